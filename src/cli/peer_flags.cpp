#include "cli/peer_flags.h"

#include <array>

#include "base/error.h"
#include "cli/values.h"

namespace kamerton::cli {
namespace {
namespace peers {

constexpr unsigned bit(Peer peer) {
  return 1U << static_cast<unsigned>(peer);
}

constexpr unsigned server = bit(Peer::llama_server);
constexpr unsigned chat = bit(Peer::llama_cli);
constexpr unsigned bench = bit(Peer::llama_bench);
constexpr unsigned quantize = bit(Peer::llama_quantize);
constexpr unsigned replying = server | chat;
/// Those that share llama.cpp's parser. llama-bench has its own.
constexpr unsigned common = replying | bit(Peer::llama_perplexity);
constexpr unsigned whisper_cli = bit(Peer::whisper_cli);
constexpr unsigned whisper_server = bit(Peer::whisper_server);
constexpr unsigned whisper = whisper_cli | whisper_server;

/// A flag that only tunes the peer's own speed or memory, or asks for what Kamerton does anyway.
struct Inert {
  unsigned programs;
  const char* names;
  const char* placeholder;  ///< Empty for a switch. In brackets, the value may be left out.
  const char* reason;
};

/// A flag that would change the result in a way that Kamerton cannot.
struct Refused {
  unsigned programs;
  const char* names;
  const char* reason;
  const char* neutral = nullptr;  ///< The number at which it is off, and is accepted.
};

constexpr const char* spinning = "threads spin briefly, then sleep";
constexpr const char* cache_stays = "a layer's cache stays on its device; lower -ngl to move both";
constexpr const char* own_layout = "each device keeps weights in the layout that suits it";
constexpr const char* drafts_alike = "a draft model takes the model's threads and settings";
constexpr const char* no_video = "there is no video; give some of its frames as images";
constexpr const char* no_tools = "the server runs no tools, and reaches no other host";
constexpr const char* no_local_files = "a request never reads a local file";

constexpr auto inert = std::to_array<Inert>({
    // Threads.
    {common | bench, "--poll", "N", spinning},
    {common, "--poll-batch", "0|1", spinning},
    {common | bench, "--prio,--prio-batch", "N", "start the program under `nice` instead"},
    {common | bench, "--numa", "TYPE", "start the program under `numactl` instead"},
    {common, "-Cb,--cpu-mask-batch,-Crb,--cpu-range-batch,--cpu-strict-batch", "X",
     "prompts run on the CPUs that -C or -Cr gives"},

    // Memory.
    {common, "-fit,--fit", "[on|off]", "what -ngl and -ncmoe leave open is always fitted"},
    {common | bench, "-fitc,--fit-ctx", "N", "a context that -c gives is never shortened"},
    {common, "-ncffn,--n-cpu-ffn", "N", "a dense layer is placed whole; use -ngl"},
    {common, "-kvo,--kv-offload,-nkvo,--no-kv-offload", "", cache_stays},
    {bench, "-nkvo,--no-kv-offload", "0|1", cache_stays},
    {common, "--repack,-nr,--no-repack,--no-host", "", own_layout},
    {bench, "--repack,--no-host", "0|1", own_layout},
    {common | bench, "-lzm,--lazy-mode", "MODE", "a mapped table is always read as it is needed"},
    {common | bench, "-dio,--direct-io,-ndio,--no-direct-io", "[0|1]",
     "files are read through the system's cache"},
    {common, "-dt,--defrag-thold", "N", "a cache of pages needs no defragmenting"},
    {common, "--swa-full", "", "the prompt cache keeps what it needs of a sliding window"},
    {common, "--perf,--no-perf", "", "timings are always kept"},
    {bit(Peer::llama_perplexity), "-s,--seed", "N", "nothing is sampled"},
    {chat | bit(Peer::llama_perplexity), "--warmup,--no-warmup", "", "there is no warm-up"},

    // Replies.
    {replying, "--jinja,--no-jinja", "", "templates are always Jinja"},
    {replying, "--no-context-shift", "", "the context is never shifted"},
    {replying, "--keep", "N", "the context is never shifted, so every token is kept"},
    {replying, "-bs,--backend-sampling", "", "the device always picks the candidates"},
    {replying, "--mtmd-batch-max-tokens", "N", "an image is encoded a tile at a time"},
    {replying, "-ctxcp,--ctx-checkpoints,--swa-checkpoints,-cms,--checkpoint-min-step", "N",
     "the prompt cache places its own snapshots"},
    {replying, "--log-prompts-dir", "PATH", "prompts are never logged"},

    // Drafts.
    {replying, "--spec-default", "", "speculative decoding is on by default"},
    {replying,
     "--spec-draft-cpu-mask,-Cd,--cpu-mask-draft,--spec-draft-cpu-range,-Crd,--cpu-range-draft,"
     "--spec-draft-cpu-mask-batch,-Cbd,--cpu-mask-batch-draft,--spec-draft-cpu-strict,"
     "--cpu-strict-draft,--spec-draft-cpu-strict-batch,--cpu-strict-batch-draft,--spec-draft-prio,"
     "--prio-draft,--spec-draft-prio-batch,--prio-batch-draft,--spec-draft-poll,--poll-draft,"
     "--spec-draft-poll-batch,--poll-batch-draft",
     "X", drafts_alike},
    {replying,
     "--spec-draft-type-k,-ctkd,--cache-type-k-draft,--spec-draft-type-v,-ctvd,"
     "--cache-type-v-draft,--spec-draft-n-ubatch,-cd,--ctx-size-draft",
     "X", drafts_alike},
    {replying,
     "--spec-draft-override-tensor,-otd,--override-tensor-draft,--spec-draft-n-cpu-moe,"
     "--spec-draft-ncmoe,-ncmoed,--n-cpu-moe-draft",
     "X", "a draft model is fitted by itself; see -ngld"},
    {replying, "--spec-draft-cpu-moe,-cmoed,--cpu-moe-draft", "",
     "a draft model is fitted by itself; see -ngld"},
    {replying, "--spec-draft-backend-sampling,--no-spec-draft-backend-sampling", "",
     "the device always picks the drafts"},
    {replying, "--spec-draft-sampling", "MODE", "drafts never change a reply"},
    {replying, "--spec-ngram-size-n,--spec-ngram-size-m,--spec-ngram-min-hits", "N",
     "drafts from the context set their own length"},
    {server, "-lcs,--lookup-cache-static,-lcd,--lookup-cache-dynamic", "FILE",
     "drafts are looked up in the context alone"},

    // llama-server.
    {server, "-cb,--cont-batching,-nocb,--no-cont-batching", "", "batching is always continuous"},
    {server, "-kvu,--kv-unified,-no-kvu,--no-kv-unified", "", "requests always share the context"},
    {server, "--cache-reuse", "N", "the cache reuses prefixes, and never shifts the rest"},
    {server, "--cache-idle-slots,--no-cache-idle-slots", "", "every request's prompt is cached"},
    {server, "-sps,--slot-prompt-similarity", "X", "a request reuses the longest cached prefix"},
    {server, "--slot-save-path", "PATH", "the prompt cache is saved to disk by itself"},
    {server, "--threads-http", "N", "one thread serves every connection"},
    {server, "--props", "", "POST /props has nothing to change"},
    {server, "--ui-config,--webui-config,--ui-config-file,--webui-config-file", "X",
     "the chat page has its own settings"},
    {server, "-no-ag,--no-agent,--no-ui-mcp-proxy,--no-webui-mcp-proxy", "", no_tools},

    // llama-cli and llama-completion.
    {chat, "-np,--parallel", "N", "`run` has one conversation; see `bench -npl`"},
    {chat, "-cram,--cache-ram", "N", "the conversation stays in the device's cache"},
    {chat, "--prompt-cache", "FILE", "only `kamerton serve` keeps prompts on disk"},
    {chat, "--prompt-cache-all,--prompt-cache-ro", "",
     "only `kamerton serve` keeps prompts on disk"},
    {chat, "-i,--interactive,-if,--interactive-first", "",
     "a terminal always gets a chat, unless -st is given"},
    {chat, "-mli,--multiline-input", "", R"(pasted lines are one message, and \ continues one)"},
    {chat, "--simple-io", "", "replies are always plain text"},
    {chat, "-co,--color", "[on|off|auto]", "replies are always plain text"},
    {chat, "-ptc,--print-token-count", "N", "each reply ends with its counts"},
    {chat, "-gaw,--grp-attn-w", "N", "attention is never grouped"},

    // llama-quantize.
    {quantize, "--allow-requantize", "", "a quantised model is always taken, with a warning"},
    {quantize, "--max-buffer-size", "MIB", "each thread holds only a few megabytes"},

    // whisper.cpp.
    {whisper | bit(Peer::whisper_bench), "-fa,--flash-attn,-nfa,--no-flash-attn", "",
     "attention is always flash attention"},
    {whisper, "-oved,--ov-e-device", "NAME", "there is no OpenVINO; choose a device with -dev"},
    {whisper, "-ac,--audio-ctx", "N", "the encoder always takes a whole window"},
    {whisper, "-wt,--word-thold", "N", "word times come from attention, which needs no threshold"},
    {whisper, "-debug,--debug-mode", "", "-v logs more"},
    {whisper, "-pc,--print-colors,--print-confidence", "", "-ojf has each token's probability"},
    {whisper_server, "--convert", "", "every format is read without it"},
    {whisper_server, "-nc,--no-context", "", "a request never sees the text of another"},
    {whisper_server, "-nlp,--no-language-probabilities", "",
     "only the likeliest language is given"},
    {whisper_server, "-pr,--print-realtime,-pp,--print-progress", "",
     "the log holds no transcripts"},
});

constexpr auto refused = std::to_array<Refused>({
    {common | bench, "--rpc", "a model runs on one machine"},
    {common, "--control-vector,--control-vector-scaled,--control-vector-layer-range",
     "there are no control vectors"},
    {common, "-mu,--model-url,-dr,--docker-repo",
     "models come from Hugging Face, with -hf; download any other and give it to -m"},
    {common, "--completion-bash", "completions for bash, zsh and fish are installed with Kamerton"},

    {replying, "--context-shift", "old tokens are never dropped; raise -c"},
    {replying, "-mmu,--mmproj-url",
     "a projector comes with its model, by -hf; download any other and give it to -mm"},
    {replying, "--video-fps,--video-timestamp-interval,--video-ffmpeg-dir", no_video},
    {replying, "--gpt-oss-20b-default,--gpt-oss-120b-default", "name the model with -hf or -m"},

    {server,
     "--tools,--tools-runtime,--mcp-servers-config,--mcp-servers-json,-ag,--agent,--ui-mcp-proxy,"
     "--webui-mcp-proxy",
     no_tools},
    {server, "--media-path", no_local_files},
    {server | whisper_server, "--path,--public",
     "a request never reads a local file; serve the folder from a reverse proxy"},

    {chat, "--video", no_video},
    {chat, "--vision-gemma-4b-default,--vision-gemma-12b-default", "name the model with -hf or -m"},
    {chat, "--server-base", "`run` loads the model itself; open the server's page to chat there"},
    {chat, "-gan,--grp-attn-n", "there is no Self-Extend; see --rope-scaling", "1"},

    {quantize, "--imatrix,--include-weights,--exclude-weights",
     "weights are rounded with no importance matrix; use llama-quantize for that"},
    {quantize, "--keep-split", "the output is one file; llama-gguf-split can cut it"},

    {whisper_cli, "-owts,--output-words,-fp,--font-path",
     "no karaoke script is written; -ml 1 -sow -osrt gives a cue for each word"},
    {whisper, "-di,--diarize,-tdrz,--tinydiarize", "speakers are not told apart"},
    {whisper, "-ps,--print-special", "only text is kept; -ojf lists its tokens"},
    {whisper_cli, "-ls,--log-score", "-ojf has each token's probability"},
    {whisper, "--grammar,--grammar-rule,--grammar-penalty",
     "speech follows no grammar; see --prompt and -sns"},
});

}  // namespace peers
}  // namespace

void add_peer_flags(Flags& flags, Peer peer) {
  for (const peers::Inert& flag : peers::inert) {
    if ((flag.programs & peers::bit(peer)) != 0) {
      flags.add_inert(flag.names, flag.placeholder, flag.reason);
    }
  }
  for (const peers::Refused& flag : peers::refused) {
    if ((flag.programs & peers::bit(peer)) == 0) {
      continue;
    }
    if (flag.neutral == nullptr) {
      flags.add_refused(flag.names, flag.reason);
      continue;
    }
    flags.add({flag.names, "N"}, [&flag](const std::string& value) {
      if (value != flag.neutral) {
        throw ArgumentError("it is not supported, except at {}: {}", flag.neutral, flag.reason);
      }
    });
  }
}

}  // namespace kamerton::cli
