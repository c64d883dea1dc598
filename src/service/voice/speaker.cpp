#include "service/voice/speaker.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "formats/gguf/reader.h"
#include "service/media/media_reader.h"

namespace kamerton {
namespace {

/// On one device, since a network's parts leave activations for each other.
Placement place_part(const Program& program, std::string_view name, const Capacity& capacity,
                     const Device& host, std::span<const Device* const> targets,
                     const EngineOptions& options) {
  const auto capacity_on = [&](bool /*on_gpu*/) { return capacity; };
  Placement placement = place_beside(program, name, host, targets, options, capacity_on);
  if (placement.stages.size() == 1) {
    return placement;
  }
  log::warning("{} runs on the CPU, since {} cannot run all of it", name,
               targets.front()->info().name);
  return place_beside(program, name, host, {}, options, capacity_on);
}

bool has_sound(const Speaker::Speech& speech) {
  return !speech.error && std::ranges::count(speech.frame, voice::end_code) == 0;
}

}  // namespace

voice::Vocoder open_vocoder(const VoiceFiles& files, const Model& backbone) {
  if (files.vocoder.empty() || files.detokenizer.empty()) {
    throw ArgumentError("speaking takes both a vocoder and a detokenizer; give the {}-*.gguf too",
                        files.vocoder.empty() ? "vocoder" : "tokenizer");
  }
  const GgufFile vocoder = GgufFile::open(files.vocoder);
  const GgufFile detokenizer = GgufFile::open(files.detokenizer);
  return {{vocoder.metadata(), vocoder.tensors()},
          {detokenizer.metadata(), detokenizer.tensors()},
          backbone};
}

Speaker::Speaker(voice::Vocoder vocoder, int sequences, int context, const Device& host,
                 std::span<const Device* const> targets, const EngineOptions& options)
    : vocoder_(std::move(vocoder)),
      depthformer_(vocoder_.depthformer(),
                   place_part(vocoder_.depthformer().program, "the depthformer",
                              voice::Depthformer::capacity_for(sequences), host, targets, options)),
      detokenizer_(vocoder_, place_part(vocoder_.detokenizer(), "the detokenizer",
                                        voice::Detokenizer::capacity_for(sequences, context), host,
                                        targets, options)) {}

void Speaker::add(SequenceId sequence, SpokenReply& reply, std::span<const float> state) {
  added_.push_back({sequence, &reply});
  states_.insert(states_.end(), state.begin(), state.end());
}

std::span<const Speaker::Speech> Speaker::speak() {
  spoken_.clear();
  std::swap(spoken_, added_);
  choose_frames();
  detokenize();
  return spoken_;
}

void Speaker::choose_frames() {
  std::vector<voice::Depthformer::Task> tasks;
  tasks.reserve(spoken_.size());
  for (const Speech& speech : spoken_) {
    tasks.push_back({&speech.reply->sampler});
  }
  depthformer_.make_frames(std::exchange(states_, {}), tasks);
  for (auto task = tasks.begin(); Speech & speech : spoken_) {
    speech.frame = task->frame;
    speech.error = (task++)->error;
    if (speech.frame.front() == voice::end_code) {
      speech.frame.fill(voice::end_code);
    }
    speech.row = std::make_shared<std::vector<float>>(vocoder_.embed_for_backbone(speech.frame));
    speech.token = media_token(std::as_bytes(std::span(*speech.row)), 0);
  }
}

void Speaker::detokenize() {
  std::vector<voice::Detokenizer::Task> tasks;
  for (const Speech& speech : spoken_) {
    SpokenReply& reply = *speech.reply;
    if (speech.frame.front() == voice::end_code) {
      reply.utterance.clear();
      reply.detokenized = 0;
    } else if (has_sound(speech)) {
      // After a pre-emption, the slot has yet to learn what has been heard.
      for (; reply.detokenized < std::ssize(reply.utterance); ++reply.detokenized) {
        detokenizer_.make_spectra(std::array{voice::Detokenizer::Task{
            speech.sequence, reply.detokenized, reply.utterance[reply.detokenized]}});
      }
      tasks.push_back({speech.sequence, reply.detokenized++, speech.frame});
      reply.utterance.push_back(speech.frame);
    }
  }
  std::span<const float> spectra = detokenizer_.make_spectra(tasks);
  for (Speech& speech : spoken_) {
    speech.spectra = spectra.first(has_sound(speech) ? voice::frame_floats : 0);
    spectra = spectra.subspan(speech.spectra.size());
  }
}

}  // namespace kamerton
