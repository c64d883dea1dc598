#include "speech/audio/reader.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sndfile.h>

#include <array>
#include <cmath>
#include <complex>
#include <csignal>
#include <cstdlib>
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
constexpr int wav = SF_FORMAT_WAV | SF_FORMAT_PCM_16;
constexpr int float_wav = SF_FORMAT_WAV | SF_FORMAT_FLOAT;
constexpr int flac = SF_FORMAT_FLAC | SF_FORMAT_PCM_24;
constexpr int mp3 = SF_FORMAT_MPEG | SF_FORMAT_MPEG_LAYER_III;
constexpr int vorbis = SF_FORMAT_OGG | SF_FORMAT_VORBIS;
constexpr int opus = SF_FORMAT_OGG | SF_FORMAT_OPUS;

double phase(double frequency, std::size_t index, int rate) {
  return 2 * std::numbers::pi * frequency * static_cast<double>(index) / rate;
}

/// A sine whose channels differ in loudness, and average an amplitude of 0.25.
struct Tone {
  int format = wav;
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
    const test::TemporaryDirectory folder;
    const auto path = folder.path() / "tone";
    SF_INFO info{.samplerate = rate, .channels = channels, .format = format};
    SNDFILE* file = sf_open(path.c_str(), SFM_WRITE, &info);
    EXPECT_EQ(sf_write_float(file, samples.data(), std::ssize(samples)), std::ssize(samples));
    sf_close(file);
    return test::read_file(path);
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

Reading from_memory(std::string_view bytes) {
  return read_all(AudioInput::copy_of(bytes, "tone"));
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

/// The tests of the command line cover ffmpeg. These see what libsndfile does alone.
class Audio : public testing::Test {
  void SetUp() override { setenv("PATH", "/nonexistent", 1); }  // NOLINT(concurrency-mt-unsafe)
};

TEST_F(Audio, LosslessTonesEqualTheSineAt16kHz) {
  for (const Tone& tone : {Tone{}, Tone{wav, 8000}, Tone{wav, 44100, 2}, Tone{float_wav, 48000, 6},
                           Tone{flac, 22050, 2}, Tone{flac, 192000},
                           Tone{SF_FORMAT_WAVEX | SF_FORMAT_PCM_24, 11025, 3},
                           Tone{SF_FORMAT_RF64 | SF_FORMAT_DOUBLE, 12345},
                           Tone{SF_FORMAT_AIFF | SF_FORMAT_PCM_32, 32000}}) {
    SCOPED_TRACE(fmt::format("format {:x} at {} Hz", tone.format, tone.rate));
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

TEST_F(Audio, LossyTonesKeepTheirLoudnessAndTiming) {
  for (const Tone& tone :
       {Tone{mp3, 44100, 2}, Tone{mp3, 8000}, Tone{vorbis, 44100, 2}, Tone{opus, 48000, 2},
        Tone{SF_FORMAT_WAV | SF_FORMAT_ULAW, 8000}, Tone{SF_FORMAT_WAV | SF_FORMAT_PCM_U8}}) {
    SCOPED_TRACE(fmt::format("format {:x} at {} Hz", tone.format, tone.rate));
    const auto [samples, error] = from_memory(tone.encode());
    EXPECT_EQ(error, "");
    EXPECT_EQ(samples.size(), sample_rate);
    // A shift of one sample would move it by 0.04.
    EXPECT_LT(std::abs(component(samples) - 0.25), 0.02);
  }
}

TEST_F(Audio, TonesAbove8kHzDoNotFoldBack) {
  const Reading reading = from_memory(Tone{float_wav, 48000, 1, 1, 10000}.encode());
  EXPECT_LT(std::abs(component(reading.samples, 6000)), 1e-4);
}

TEST_F(Audio, FilesAndPipesGiveWhatMemoryDoes) {
  const test::TemporaryDirectory folder;
  // The first is longer than what a pipe keeps.
  for (const Tone& tone : {Tone{float_wav, 48000, 2, 3}, Tone{flac}, Tone{mp3}, Tone{opus},
                           Tone{SF_FORMAT_WAV | SF_FORMAT_IMA_ADPCM}}) {
    SCOPED_TRACE(fmt::format("format {:x}", tone.format));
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

TEST_F(Audio, WavWithNoLengthReadsToItsEnd) {
  const std::string bytes = Tone{}.encode();
  const Reading expected = from_memory(bytes);
  // As ffmpeg, SoX, arecord and recorders that were killed leave them.
  for (const auto& [riff, data] : {std::pair{0xFFFFFFFFU, 0xFFFFFFFFU},
                                   {0x7FFFF024, 0x7FFFF000},
                                   {0x80000024, 0x80000000},
                                   {0, 0},
                                   {36, 0}}) {
    SCOPED_TRACE(fmt::format("sizes {:x} and {:x}", riff, data));
    for (const auto source : {from_memory, from_pipe}) {
      const Reading reading = source(with_sizes(bytes, riff, data));
      EXPECT_EQ(reading.error, "");
      EXPECT_EQ(reading.samples, expected.samples);
    }
  }
}

TEST_F(Audio, ChunksAfterTheDataAreNotSound) {
  const std::string list = "LIST\4\0\0\0INFO"s;
  const std::string bytes = Tone{}.encode();
  EXPECT_EQ(from_pipe(bytes + list).samples.size(), sample_rate);
  EXPECT_THAT(from_memory(with_sizes(bytes.substr(0, 44) + list, 48, 0)).error,
              HasSubstr("holds no audio"));
}

TEST_F(Audio, PipedWavIsReadWhileItIsWritten) {
  Pipe pipe;
  pipe.write(with_sizes(Tone{}.encode(), 0, 0));
  AudioReader reader(std::move(*pipe.input));
  std::array<float, 100> block{};
  EXPECT_EQ(reader.read(block), block.size());
  EXPECT_EQ(reader.length(), std::nullopt);
}

TEST_F(Audio, LengthIsInSamplesAt16kHz) {
  EXPECT_EQ(AudioReader(AudioInput::copy_of(Tone{flac, 44100, 2, 2}.encode(), "tone")).length(),
            2 * sample_rate);
}

TEST_F(Audio, JoinedStreamsAreAllRead) {
  const std::string tag = "ID3\4\0\0\0\0\1\0"s + std::string(128, '\0');
  for (const int format : {mp3, vorbis, opus}) {
    SCOPED_TRACE(fmt::format("format {:x}", format));
    const std::string lead = format == mp3 ? tag : "";
    std::string bytes = lead + Tone{format, 48000, 2}.encode();
    bytes += lead + Tone{format, 24000, 1, 4, 1000}.encode();
    const auto [samples, error] = from_memory(bytes);
    EXPECT_EQ(error, "");
    ASSERT_NEAR(samples.size(), 5 * sample_rate, 0.15 * sample_rate);
    EXPECT_NEAR(std::abs(component(std::span(samples).first(sample_rate))), 0.25, 0.02);
    EXPECT_NEAR(std::abs(component(std::span(samples).last(sample_rate), 1000)), 0.25, 0.02);
  }
}

TEST_F(Audio, CutOffFilesGiveTheirStartAndSaySo) {
  for (const int format : {wav, flac, mp3, vorbis, opus}) {
    SCOPED_TRACE(fmt::format("format {:x}", format));
    const std::string bytes = Tone{format, 48000, 1, 5}.encode();
    for (const auto source : {from_memory, from_pipe}) {
      const auto [samples, error] = source(bytes.substr(0, bytes.size() * 4 / 5));
      EXPECT_THAT(error, testing::ContainsRegex("cut off|damaged"));
      ASSERT_GE(samples.size(), sample_rate);
      EXPECT_LT(std::abs(component(std::span(samples).first(sample_rate)) - 0.25), 0.02);
    }
  }
}

TEST_F(Audio, BadInputIsNamed) {
  const std::string good = Tone{float_wav}.encode();
  const float not_a_number = std::numeric_limits<float>::quiet_NaN();
  const auto patched = [&](std::size_t offset, const auto& value) {
    return std::string(good).replace(offset, sizeof value, reinterpret_cast<const char*>(&value),
                                     sizeof value);
  };
  const std::pair<std::string, const char*> cases[]{
      {"", "is empty"},
      {"Dear Sir", "it starts with \"Dear Sir\"; install ffmpeg"},
      {good.substr(0, 30), "damaged or unusual WAV file"},
      {"fLaC and no more", "damaged or unusual FLAC file"},
      {"OggS and no more", "damaged or unusual Ogg file"},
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

TEST_F(Audio, MutatedHeadersGiveSoundOrAnError) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const int format : {wav, flac, vorbis}) {
    const std::string good = Tone{.format = format, .seconds = 0.1}.encode();
    for (int round = 0; round < 100; ++round) {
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
