#include "speech/audio/reader.h"

#include <fcntl.h>
#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <complex>
#include <csignal>
#include <cstdlib>
#include <functional>
#include <future>
#include <limits>
#include <numbers>
#include <random>

#include "base/atomic_file.h"
#include "base/error.h"
#include "support/files.h"

namespace kamerton::speech {
namespace {

using namespace std::string_literals;
using testing::HasSubstr;
using testing::Not;

constexpr double pitch = 440;

// Options for the `ffmpeg` program, which encodes the tests' recordings.
constexpr const char* wav = "-bitexact -f wav";
constexpr const char* float_wav = "-c:a pcm_f32le -bitexact -f wav";
constexpr const char* flac = "-f flac";
constexpr const char* mp3 = "-f mp3";
constexpr const char* vorbis = "-c:a libvorbis -f ogg";
constexpr const char* opus = "-c:a libopus -compression_level 0 -f ogg";
constexpr const char* m4a = "-aac_coder fast -movflags faststart -f ipod";
constexpr const char* webm = "-c:a libopus -compression_level 0 -f webm";

double phase(double frequency, std::size_t index, int rate) {
  return 2 * std::numbers::pi * frequency * static_cast<double>(index) / rate;
}

/// What `ffmpeg` makes of interleaved samples.
std::string encode(std::span<const float> samples, int rate, int channels,
                   std::string_view options) {
  const test::TemporaryDirectory folder;
  const auto raw =
      folder.write("raw", {reinterpret_cast<const char*>(samples.data()), samples.size_bytes()});
  const auto encoded = folder.path() / "encoded";
  const std::string command =
      fmt::format("ffmpeg -nostdin -loglevel error -f f32le -ar {} -ac {} -i '{}' {} '{}'", rate,
                  channels, raw.string(), options, encoded.string());
  // NOLINTNEXTLINE(concurrency-mt-unsafe,bugprone-command-processor)
  EXPECT_EQ(std::system(command.c_str()), 0) << command;
  return test::read_file(encoded);
}

/// A sine whose channels differ in loudness, and average an amplitude of 0.25.
struct Tone {
  std::string format = wav;
  int rate = sample_rate;
  int channels = 1;
  double seconds = 1;
  double frequency = pitch;

  [[nodiscard]] std::string encode() const {
    std::vector<float> samples;
    for (int index = 0; index < seconds * rate; ++index) {
      for (int channel = 0; channel < channels; ++channel) {
        samples.push_back(0.5 * (channel + 1) / (channels + 1) *
                          std::sin(phase(frequency, index, rate)));
      }
    }
    return speech::encode(samples, rate, channels, format);
  }
};

/// The amplitude and phase of one frequency.
std::complex<double> component(std::span<const float> samples, double frequency = pitch) {
  std::complex<double> sum;
  for (std::size_t index = 0; index < samples.size(); ++index) {
    const double angle = phase(frequency, index, sample_rate);
    sum += std::complex(std::sin(angle), std::cos(angle)) * double{samples[index]};
  }
  return 2.0 * sum / static_cast<double>(samples.size());
}

/// The amplitude of one frequency in the second that starts at `start`.
double amplitude_at(std::span<const float> samples, double start, double frequency = pitch) {
  const auto first = static_cast<std::size_t>(start * sample_rate);
  return first + sample_rate > samples.size()
             ? -1
             : std::abs(component(samples.subspan(first, sample_rate), frequency));
}

struct Reading {
  std::vector<float> samples;
  std::string error;
};

Reading read_all(AudioInput input) {
  Reading reading;
  try {
    AudioReader reader(std::move(input));
    std::array<float, 999> block{};
    while (const std::size_t count = reader.read(block)) {
      reading.samples.insert(reading.samples.end(), block.begin(), block.begin() + count);
    }
    reader.check_whole();
  } catch (const FileError& error) {
    reading.error = error.what();
  }
  return reading;
}

AudioInput in_memory(std::string_view bytes) {
  const auto copied = std::as_bytes(std::span(bytes));
  const auto storage = Storage::adopt({copied.begin(), copied.end()});
  return AudioInput::within(
      storage, {reinterpret_cast<const char*>(storage->bytes().data()), bytes.size()}, "tone");
}

Reading from_memory(std::string_view bytes) {
  return read_all(in_memory(bytes));
}

struct Pipe {
  Pipe() {
    std::array<int, 2> ends{};
    EXPECT_EQ(pipe2(ends.data(), O_CLOEXEC), 0);
    const Descriptor read_end(ends[0]);
    write_end = Descriptor(ends[1]);
    input = AudioInput::open(fmt::format("/proc/self/fd/{}", ends[0]));
  }

  void write(std::string_view bytes) const {
    write_all(write_end, "pipe", std::as_bytes(std::span(bytes)));
  }

  Descriptor write_end;
  std::optional<AudioInput> input;
};

Reading from_pipe(std::string_view bytes) {
  std::signal(SIGPIPE, SIG_IGN);
  Pipe pipe;
  const auto writing = std::async(std::launch::async, [&] {
    const Descriptor end = std::move(pipe.write_end);
    write_all(end, "pipe", std::as_bytes(std::span(bytes)));
  });
  Reading reading = read_all(std::move(*pipe.input));
  writing.wait();
  return reading;
}

std::string with_sizes(std::string bytes, std::uint32_t riff, std::uint32_t data) {
  bytes.replace(4, 4, reinterpret_cast<const char*>(&riff), 4);
  return bytes.replace(bytes.find("data") + 4, 4, reinterpret_cast<const char*>(&data), 4);
}

TEST(Audio, LosslessTonesEqualTheSineAt16kHz) {
  for (const Tone& tone :
       {Tone{}, Tone{wav, 8000}, Tone{wav, 44100, 2}, Tone{float_wav, 48000, 6},
        Tone{flac, 22050, 2}, Tone{flac, 192000}, Tone{"-c:a pcm_s24le -f wav", 11025, 3},
        Tone{"-c:a pcm_f64le -rf64 always -f wav", 12345}, Tone{"-c:a pcm_s32be -f aiff", 32000},
        Tone{"-f w64"}, Tone{"-f caf"}, Tone{"-f au"}, Tone{"-f wv"}, Tone{"-f tta"},
        Tone{"-c:a alac -f ipod", 44100, 2}}) {
    SCOPED_TRACE(fmt::format("{} at {} Hz", tone.format, tone.rate));
    const auto [samples, error] = from_memory(tone.encode());
    EXPECT_EQ(error, "");
    ASSERT_EQ(samples.size(), sample_rate);
    // The filter rings where the tone starts and stops.
    constexpr std::size_t edge = 400;
    for (std::size_t index = edge; index < samples.size() - edge; ++index) {
      ASSERT_NEAR(samples[index], 0.25 * std::sin(phase(pitch, index, sample_rate)), 1e-4) << index;
    }
  }
}

TEST(Audio, LossyTonesKeepTheirLoudnessAndTiming) {
  for (const Tone& tone :
       {Tone{mp3, 44100, 2}, Tone{mp3, 8000}, Tone{vorbis, 44100, 2, 3}, Tone{opus, 48000, 2},
        Tone{"-c:a pcm_mulaw -f wav", 8000}, Tone{"-c:a pcm_u8 -f wav"}}) {
    SCOPED_TRACE(fmt::format("{} at {} Hz", tone.format, tone.rate));
    const auto [samples, error] = from_memory(tone.encode());
    EXPECT_EQ(error, "");
    EXPECT_EQ(samples.size(), tone.seconds * sample_rate);
    // A shift of one sample would move it by 0.04.
    EXPECT_LT(std::abs(component(samples) - 0.25), 0.02);
  }
}

TEST(Audio, ContainersOfVideoAndBroadcastsAreRead) {
  for (const char* format : {m4a, webm, "-f adts", "-f ac3", "-f eac3", "-strict -2 -f dts",
                             "-c:a wmav2 -f asf", "-f avi", "-f flv", "-f mpeg", "-f mpegts"}) {
    SCOPED_TRACE(format);
    const auto [samples, error] = from_memory(Tone{format, 44100, 1, 2}.encode());
    EXPECT_EQ(error, "");
    EXPECT_NEAR(samples.size(), 2 * sample_rate, 0.1 * sample_rate);
    EXPECT_NEAR(amplitude_at(samples, 0.5), 0.25, 0.02);
  }
}

TEST(Audio, ChannelsThatCancelAreHeard) {
  // The second channel agrees with the first, opposes it, and then says something else.
  std::vector<float> stereo;
  for (int index = 0; index < 9 * sample_rate; ++index) {
    const double left = 0.25 * std::sin(phase(pitch, index, sample_rate));
    const double other = 0.25 * std::sin(phase(1000, index, sample_rate));
    stereo.push_back(left);
    stereo.push_back(std::array{left, 0.1 - 0.9 * left, other}.at(index / (3 * sample_rate)));
  }
  const auto [samples, error] = from_memory(encode(stereo, sample_rate, 2, wav));
  EXPECT_NEAR(amplitude_at(samples, 1), 0.25, 1e-3);
  EXPECT_NEAR(amplitude_at(samples, 4), 0.25, 1e-3);
  EXPECT_NEAR(amplitude_at(samples, 7), 0.125, 1e-3);
  EXPECT_NEAR(amplitude_at(samples, 7, 1000), 0.125, 1e-3);
}

TEST(Audio, SoundKeepsItsPlaceOnTheContainersClock) {
  // A picture from the start, and two seconds of sound at 5 s and two more at 10 s.
  const std::string late =
      "-f lavfi -i color=size=16x16:rate=5:duration=14 -af 'asetpts=PTS+(5+3*gte(T\\,2))/TB' ";
  for (const char* format :
       {"-c:v ffv1 -c:a pcm_s16le -f matroska", "-c:v mpeg2video -f mpegts", "-ar 44100 -f flv"}) {
    SCOPED_TRACE(format);
    const auto [samples, error] = from_memory(Tone{late + format, 48000, 1, 4}.encode());
    EXPECT_EQ(error, "");
    EXPECT_NEAR(samples.size(), 12 * sample_rate, 0.1 * sample_rate);
    for (const auto& [start, amplitude] :
         {std::pair{3.9, 0.0}, {5.1, 0.25}, {8.0, 0.0}, {10.9, 0.25}}) {
      EXPECT_NEAR(amplitude_at(samples, start), amplitude, 0.02) << start;
    }
  }
}

TEST(Audio, TonesAbove8kHzDoNotFoldBack) {
  const Reading reading = from_memory(Tone{float_wav, 48000, 1, 1, 10000}.encode());
  EXPECT_LT(std::abs(component(reading.samples, 6000)), 1e-4);
}

TEST(Audio, FilesAndPipesGiveWhatMemoryDoes) {
  const test::TemporaryDirectory folder;
  // The first is longer than what a pipe keeps.
  for (const Tone& tone : {Tone{float_wav, 48000, 2, 6}, Tone{flac}, Tone{mp3}, Tone{opus},
                           Tone{"-c:a adpcm_ima_wav -f wav"}}) {
    SCOPED_TRACE(tone.format);
    const std::string bytes = tone.encode();
    const Reading expected = from_memory(bytes);
    EXPECT_GE(expected.samples.size(), tone.seconds * sample_rate);
    for (const Reading& reading :
         {from_pipe(bytes), read_all(AudioInput::open(folder.write("-a b é.bin", bytes)))}) {
      EXPECT_EQ(reading.error, "");
      EXPECT_EQ(reading.samples, expected.samples);
    }
  }
}

TEST(Audio, WavWithNoLengthOrTooShortALengthReadsToItsEnd) {
  const std::string bytes = Tone{}.encode();
  const Reading expected = from_memory(bytes);
  // As ffmpeg, SoX, arecord and recorders that were killed leave them.
  for (const auto& [riff, data] : {std::pair{0xFFFFFFFFU, 0xFFFFFFFFU},
                                   {0x7FFFF024, 0x7FFFF000},
                                   {0x80000024, 0x80000000},
                                   {0, 0},
                                   {36, 0},
                                   {4036, 4000},
                                   {32036, 4096}}) {
    SCOPED_TRACE(fmt::format("sizes {:x} and {:x}", riff, data));
    for (const auto source : {from_memory, from_pipe}) {
      const Reading reading = source(with_sizes(bytes, riff, data));
      EXPECT_EQ(reading.error, "");
      EXPECT_EQ(reading.samples, expected.samples);
    }
  }
}

TEST(Audio, ChunksAfterTheDataAreNotSound) {
  const std::string list = "LIST\4\0\0\0INFO"s;
  const std::string bytes = Tone{}.encode();
  const std::string cover = "id3 \1\0\1\0"s + std::string(0x10001, 'x');
  for (const std::string& tags : {list, cover + list, fmt::format("{}{}{}", cover, '\0', list),
                                  "TAG" + std::string(125, ' ')}) {
    for (const auto source : {from_memory, from_pipe}) {
      const auto [samples, error] = source(bytes + tags);
      EXPECT_EQ(error, "");
      EXPECT_EQ(samples.size(), sample_rate);
    }
  }
  EXPECT_THAT(from_memory(bytes + list + bytes).error, HasSubstr("another recording after 1.0 s"));
  EXPECT_THAT(from_memory(with_sizes(bytes.substr(0, 44) + list, 48, 0)).error,
              HasSubstr("holds no audio"));
}

TEST(Audio, OtherHeadersThatCountTooLittleAreReported) {
  // The same header, from a shorter recording.
  for (const char* format : {"-f aiff", "-f caf", "-f w64", "-rf64 always -f wav"}) {
    SCOPED_TRACE(format);
    const std::string start = Tone{format}.encode();
    const std::string bytes = start + Tone{format, sample_rate, 1, 3}.encode().substr(start.size());
    EXPECT_THAT(from_memory(bytes).error, HasSubstr("its header counts 1.0 s"));
  }
}

TEST(Audio, PipedWavIsReadWhileItIsWritten) {
  Pipe pipe;
  ASSERT_GT(fcntl(pipe.write_end.get(), F_SETPIPE_SZ, 1 << 20), 0);
  pipe.write(with_sizes(Tone{.seconds = 10}.encode(), 0, 0));
  AudioReader reader(std::move(*pipe.input));
  std::array<float, 100> block{};
  EXPECT_EQ(reader.read(block), block.size());
  EXPECT_EQ(reader.length(), std::nullopt);
}

TEST(Audio, LengthIsInSamplesAt16kHz) {
  EXPECT_EQ(AudioReader(in_memory(Tone{flac, 44100, 2, 2}.encode())).length(), 2 * sample_rate);
}

TEST(Audio, JoinedStreamsAreAllRead) {
  const std::string tag = "ID3\4\0\0\0\0\1\0"s + std::string(128, '\0');
  for (const std::string format : {mp3, vorbis, opus}) {
    SCOPED_TRACE(format);
    const std::string lead = format == mp3 ? tag : "";
    std::string bytes = lead + Tone{format, 48000, 2}.encode();
    bytes += lead + Tone{format, 24000, format == opus ? 2 : 1, 4, 1000}.encode();
    const auto [samples, error] = from_memory(bytes);
    EXPECT_EQ(error, "");
    ASSERT_NEAR(samples.size(), 5 * sample_rate, 0.15 * sample_rate);
    EXPECT_NEAR(std::abs(component(std::span(samples).first(sample_rate))), 0.25, 0.02);
    EXPECT_NEAR(std::abs(component(std::span(samples).last(sample_rate), 1000)), 0.25, 0.02);
  }
}

TEST(Audio, OpusLinksWithOtherChannelsAreReadOrReported) {
  // FFmpeg 5.1 follows this change, and 8 does not.
  const auto [samples, error] =
      from_memory(Tone{opus, 48000, 2, 3}.encode() + Tone{opus, 48000, 1}.encode());
  if (samples.size() < 3.9 * sample_rate) {
    EXPECT_THAT(error, HasSubstr("changes its format after 3.0 s"));
  } else {
    EXPECT_EQ(error, "");
  }
}

TEST(Audio, CutOffFilesGiveTheirStartAndSaySo) {
  for (const std::string format :
       {wav, flac, mp3, vorbis, opus, m4a, webm, "-f aiff", "-f au", "-f caf", "-f w64",
        "-rf64 always -f wav", "-c:a pcm_s16le -f avi", "-c:a wmav2 -f asf", "-ar 44100 -f flv"}) {
    SCOPED_TRACE(format);
    const std::string bytes = Tone{format, 48000, 1, 5}.encode();
    for (const auto source : {from_memory, from_pipe}) {
      const auto [samples, error] = source(bytes.substr(0, bytes.size() * 3 / 4));
      EXPECT_THAT(error, testing::ContainsRegex("cut off|damaged"));
      EXPECT_NEAR(amplitude_at(samples, 0.2), 0.25, 0.02);
    }
  }
}

TEST(Audio, StreamsThatWereWrittenWithNoLengthAreWhole) {
  for (const char* format : {"wav", "au", "caf", "flac", "asf", "avi", "flv", "webm"}) {
    SCOPED_TRACE(format);
    const auto [samples, error] = from_pipe(Tone{"-seekable 0 -f "s + format, 22050}.encode());
    EXPECT_EQ(error, "");
    EXPECT_NEAR(samples.size(), sample_rate, 0.15 * sample_rate);
  }
  EXPECT_THAT(from_pipe(Tone{"-seekable 0 -f aiff"}.encode()).error, HasSubstr("WAV"));
}

TEST(Audio, SoundAfterDamageIsReadAndTheLossReported) {
  for (const std::string format :
       {flac, mp3, vorbis, opus, m4a,
        "-c:a libopus -compression_level 0 -cluster_time_limit 1000 -f webm"}) {
    SCOPED_TRACE(format);
    std::string bytes = Tone{format, 24000, 1, 12}.encode();
    std::fill_n(&bytes[bytes.size() / 2], bytes.size() / 10, '\0');
    const auto [samples, error] = from_memory(bytes);
    EXPECT_THAT(error, HasSubstr("damaged"));
    EXPECT_GT(samples.size(), 10 * sample_rate);
  }
}

TEST(Audio, BadInputIsNamed) {
  const std::string good = Tone{float_wav}.encode();
  const float not_a_number = std::numeric_limits<float>::quiet_NaN();
  const auto patched = [&](std::size_t offset, const auto& value) {
    return std::string(good).replace(offset, sizeof value, reinterpret_cast<const char*>(&value),
                                     sizeof value);
  };
  const std::pair<std::string, const char*> cases[]{
      {"", "is empty"},
      {"Dear Sir", "it starts with \"Dear Sir\""},
      {good.substr(0, 30), "is not a recording"},
      {"fLaC and no more", "is not a recording"},
      {"OggS and no more", "is not a recording"},
      {Tone{.seconds = 0}.encode(), "holds no audio"},
      {patched(24, 3), "its rate is 3 Hz"},
      {patched(good.size() - 4, not_a_number), "not numbers"}};
  for (const auto& [bytes, message] : cases) {
    EXPECT_THAT(from_memory(bytes).error, HasSubstr(message));
    EXPECT_THAT(from_pipe(bytes).error, HasSubstr(message));
  }
  EXPECT_THAT([] { AudioInput::open("/"); },
              testing::ThrowsMessage<FileError>(HasSubstr("folder")));
  EXPECT_THAT([] { AudioInput::open("/dev/zero"); },
              testing::ThrowsMessage<FileError>(HasSubstr("device")));
}

TEST(Audio, MutatedHeadersGiveSoundOrAnError) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const std::string format : {wav, flac, vorbis, m4a, webm, "-f aiff", "-f caf", "-f w64"}) {
    const std::string good = Tone{.format = format, .seconds = 0.1}.encode();
    for (int round = 0; round < 40; ++round) {
      std::string bytes = good;
      for (int count = 0; count < 2; ++count) {
        bytes[random() % 64] = static_cast<char>(random());
      }
      const auto [samples, error] = (round % 2 == 0 ? from_memory : from_pipe)(bytes);
      EXPECT_FALSE(samples.empty() && error.empty());
      EXPECT_THAT(samples, Not(testing::Contains(testing::IsNan())));
    }
  }
}

}  // namespace
}  // namespace kamerton::speech
