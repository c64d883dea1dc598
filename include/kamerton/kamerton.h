/// Kamerton's C API: chat, embeddings, reranking and speech, in the caller's process.
///
/// Text is UTF-8. No function keeps a pointer that it is given, and a pointer that a callback gets
/// is valid until it returns. No exception leaves the library, and it never ends the process.
///
/// A model runs one call at a time, on the calling thread; a second call meanwhile is an error.
/// `kamerton_cancel` and `kamerton_tokenize` may be called at any time, from any thread.
#ifndef KAMERTON_KAMERTON_H
#define KAMERTON_KAMERTON_H

// NOLINTBEGIN(modernize-*): this is C.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum kamerton_status {
  KAMERTON_OK = 0,
  KAMERTON_CANCELLED = 1,          ///< By a callback or `kamerton_cancel`. The model stays usable.
  KAMERTON_ERROR_ARGUMENT = 2,     ///< The call must change. A prompt that is too long is one.
  KAMERTON_ERROR_FILE = 3,         ///< A file is missing or damaged.
  KAMERTON_ERROR_UNSUPPORTED = 4,  ///< Valid input that needs something Kamerton lacks.
  KAMERTON_ERROR_RESOURCE = 5,     ///< Too little memory or disk.
  KAMERTON_ERROR_DEVICE = 6,       ///< A device is absent or has failed.
  KAMERTON_ERROR_INTERNAL = 7,
} kamerton_status;

/// "0.1.0".
const char* kamerton_version(void);

/// One line that says why this thread's latest failed call failed. Valid until its next call.
const char* kamerton_last_error(void);

typedef enum kamerton_log_level {
  KAMERTON_LOG_DEBUG = 0,
  KAMERTON_LOG_INFO = 1,  ///< The default.
  KAMERTON_LOG_WARNING = 2,
  KAMERTON_LOG_ERROR = 3,
  KAMERTON_LOG_OFF = 4,
} kamerton_log_level;

/// The log goes to stderr.
kamerton_status kamerton_set_log_level(kamerton_log_level level);

// Models

typedef struct kamerton_model kamerton_model;

typedef enum kamerton_model_kind {
  KAMERTON_MODEL_NONE = 0,  ///< Of a null pointer.
  KAMERTON_MODEL_TEXT = 1,
  KAMERTON_MODEL_EMBEDDING = 2,
  KAMERTON_MODEL_SPEECH = 3,
  KAMERTON_MODEL_RERANKER = 4,
} kamerton_model_kind;

/// All zeros are the defaults, in this and the other options.
typedef struct kamerton_load_options {
  const char* device;  ///< "CPU", "CUDA0", "OpenCL0". Null: as much as fits goes on the GPUs.
  int threads;         ///< 0: one for each core.
  int context;         ///< In tokens. 0: 8,192, or the model's if that is less.
  bool no_tune;        ///< Use the default kernels, and skip the race at first use.
} kamerton_load_options;

/// Loads a GGUF file or a whisper.cpp `.bin`. `options` may be null. On failure `*model` is null.
kamerton_status kamerton_load(const char* path, const kamerton_load_options* options,
                              kamerton_model** model);

/// A LoRA adapter.
typedef struct kamerton_adapter {
  const char* path;  ///< A GGUF file or a PEFT folder.
  float scale;       ///< 1 applies it as it was trained, and 0 not at all.
} kamerton_adapter;

/// As `kamerton_load`, for a text or embedding model with `count` adapters.
kamerton_status kamerton_load_with_adapters(const char* path, const kamerton_load_options* options,
                                            const kamerton_adapter* adapters, size_t count,
                                            kamerton_model** model);

/// An `mmproj` file, which lets its model take images or sound.
typedef struct kamerton_projector {
  const char* path;
  const char* device;    ///< Null: where the model runs.
  int min_image_tokens;  ///< A smaller image is enlarged. 0: as the model has it.
  int max_image_tokens;  ///< A larger one is shrunk. 0: as the model has it.
} kamerton_projector;

/// As `kamerton_load_with_adapters`, for a text model with a projector, which may be null.
kamerton_status kamerton_load_with_projector(const char* path, const kamerton_load_options* options,
                                             const kamerton_projector* projector,
                                             const kamerton_adapter* adapters, size_t count,
                                             kamerton_model** model);

/// Changes the scale of `adapters[index]` for later calls. It is cheap, and loads nothing again.
kamerton_status kamerton_set_adapter_scale(kamerton_model* model, size_t index, float scale);

/// No call on the model may be running. Null is allowed.
void kamerton_free(kamerton_model* model);

kamerton_model_kind kamerton_kind(const kamerton_model* model);

/// Makes the call that is running on the model, if any, return KAMERTON_CANCELLED after its current
/// step. It is safe in a signal handler.
void kamerton_cancel(kamerton_model* model);

// Text

/// Sets `*count` to the number of tokens in `text`, and writes the first `capacity` of them. No BOS
/// is added, and text that spells a control token stays text.
kamerton_status kamerton_tokenize(const kamerton_model* model, const char* text, int32_t* tokens,
                                  size_t capacity, size_t* count);

typedef struct kamerton_message {
  const char* role;  ///< "system", "user" or "assistant".
  const char* content;
} kamerton_message;

typedef struct kamerton_chat_options {
  int max_tokens;           ///< 0: until the model stops or the context is full.
  bool greedy;              ///< Always take the likeliest token.
  float temperature;        ///< Otherwise. 0: the model's.
  uint32_t seed;            ///< 0: a random one.
  const char* stop;         ///< Text that ends the reply, and is not part of it. May be null.
  const char* json_schema;  ///< The reply follows it. May be null.
} kamerton_chat_options;

typedef struct kamerton_usage {
  int prompt_tokens;
  int cached_tokens;  ///< Of the prompt: kept from earlier calls, and not evaluated again.
  int generated_tokens;
  bool cut_off;  ///< `max_tokens` or the context ended the reply.
} kamerton_usage;

/// Gets more of a reply, or of the reasoning before it: whole letters, with a NUL after them.
/// Returns false to cancel.
typedef bool (*kamerton_text_callback)(const char* text, size_t size, bool is_reasoning,
                                       void* context);

/// Streams the reply to a conversation. `options` and `usage` may be null.
kamerton_status kamerton_chat(kamerton_model* model, const kamerton_message* messages, size_t count,
                              const kamerton_chat_options* options, kamerton_text_callback callback,
                              void* context, kamerton_usage* usage);

typedef enum kamerton_media_kind {
  KAMERTON_MEDIA_IMAGE = 0,  ///< JPEG, PNG, WebP or GIF.
  KAMERTON_MEDIA_AUDIO = 1,  ///< Any format that `kamerton transcribe` reads.
} kamerton_media_kind;

/// Whether the model was loaded with a projector for that kind.
bool kamerton_takes(const kamerton_model* model, kamerton_media_kind kind);

/// An image or a recording in a message.
typedef struct kamerton_attachment {
  kamerton_media_kind kind;
  const void* data;  ///< The contents of its file.
  size_t size;
  size_t message;  ///< Its message's index.
  size_t offset;   ///< It comes before this byte of that message's content.
} kamerton_attachment;

/// As `kamerton_chat`, with attachments. Those at one place keep their order.
kamerton_status kamerton_chat_with_attachments(kamerton_model* model,
                                               const kamerton_message* messages, size_t count,
                                               const kamerton_attachment* attachments,
                                               size_t attachment_count,
                                               const kamerton_chat_options* options,
                                               kamerton_text_callback callback, void* context,
                                               kamerton_usage* usage);

/// The floats in an embedding, or 0 for a model that makes none.
size_t kamerton_embedding_size(const kamerton_model* model);

/// Writes a text's embedding, of unit length. `size` is at most `kamerton_embedding_size`; a
/// smaller one keeps the leading dimensions.
kamerton_status kamerton_embed(kamerton_model* model, const char* text, float* values, size_t size);

/// Writes a reranker's score for each of `count` documents. The higher, the better it suits
/// `query`.
kamerton_status kamerton_rerank(kamerton_model* model, const char* query,
                                const char* const* documents, size_t count, float* scores);

// Speech

typedef struct kamerton_speech_options {
  const char* language;  ///< A code, such as "de". Null: it is detected.
  const char* prompt;    ///< Text that the recording is taken to continue. May be null.
  bool translate;        ///< Into English.
  int beam_size;         ///< From 1, which is greedy, to 5. 0: 5.
} kamerton_speech_options;

/// How recordings are cut into segments.
typedef struct kamerton_segment_options {
  bool word_times;  ///< Segments list their words.
  int max_length;   ///< Segments are cut between words to this many characters. 0: any length.
  /// The path of whisper.cpp's Silero file, which then chooses what is transcribed. May be null.
  const char* vad_model;
} kamerton_segment_options;

/// Sets those for later calls, and reads any Silero file once. `options` may be null.
kamerton_status kamerton_set_segment_options(kamerton_model* model,
                                             const kamerton_segment_options* options);

typedef struct kamerton_word {
  int64_t start_ms;
  int64_t end_ms;
  const char* text;  ///< With its punctuation, and any space before it.
  float probability;
} kamerton_word;

typedef struct kamerton_segment {
  int64_t start_ms;
  int64_t end_ms;
  const char* text;
  const char* language;  ///< The spoken language's code.
  /// With `word_times`, the words that make up the text.
  const kamerton_word* words;
  size_t word_count;
} kamerton_segment;

/// Returns false to cancel.
typedef bool (*kamerton_segment_callback)(const kamerton_segment* segment, void* context);

/// Transcribes a recording in any format that `kamerton transcribe` reads. A file that is damaged
/// part of the way through gives its segments so far, and then an error. `options` may be null.
kamerton_status kamerton_transcribe_file(kamerton_model* model, const char* path,
                                         const kamerton_speech_options* options,
                                         kamerton_segment_callback callback, void* context);

/// The same for mono samples at 16 kHz, with full scale at 1.
kamerton_status kamerton_transcribe(kamerton_model* model, const float* samples, size_t count,
                                    const kamerton_speech_options* options,
                                    kamerton_segment_callback callback, void* context);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)

#endif
