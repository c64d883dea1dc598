// Answers a question with a language model, or transcribes a recording with a Whisper model:
//
//   cc ask.c $(pkg-config --cflags --libs kamerton) -o ask
//   ./ask model.gguf "Name three rivers."
//   ./ask ggml-base.bin speech.mp3

#include <kamerton/kamerton.h>
#include <stdio.h>
#include <stdlib.h>

static bool print_text(const char* text, size_t size, bool is_reasoning, void* context) {
  (void)context;
  FILE* stream = is_reasoning ? stderr : stdout;
  return fwrite(text, 1, size, stream) == size && fflush(stream) == 0;
}

static bool print_segment(const kamerton_segment* segment, void* context) {
  (void)context;
  return printf("%7.2f %s\n", (double)segment->start_ms / 1000, segment->text) > 0;
}

static kamerton_status answer(kamerton_model* model, const char* question) {
  const kamerton_message message = {.role = "user", .content = question};
  const kamerton_chat_options options = {.max_tokens = 200};
  const kamerton_status status =
      kamerton_chat(model, &message, 1, &options, print_text, NULL, NULL);
  putchar('\n');
  return status;
}

int main(int count, char** words) {
  if (count != 3) {
    fprintf(stderr, "usage: ask MODEL QUESTION, or ask WHISPER_MODEL RECORDING\n");
    return EXIT_FAILURE;
  }
  kamerton_model* model = NULL;
  kamerton_status status = kamerton_load(words[1], NULL, &model);
  if (status == KAMERTON_OK) {
    status = kamerton_kind(model) == KAMERTON_MODEL_SPEECH
                 ? kamerton_transcribe_file(model, words[2], NULL, print_segment, NULL)
                 : answer(model, words[2]);
  }
  if (status != KAMERTON_OK && status != KAMERTON_CANCELLED) {
    fprintf(stderr, "error: %s\n", kamerton_last_error());
  }
  kamerton_free(model);
  return status == KAMERTON_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
