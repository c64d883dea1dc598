#include "server/model_pool.h"

#include <gmock/gmock.h>

#include <future>

#include "base/error.h"

namespace kamerton::server {
namespace {

/// Its device fails as soon as it is loaded.
class FailingModel final : public HostedModel {
 public:
  explicit FailingModel(int& loads) : loads_(loads) {}

  Footprint shortfall(const Footprint& /*reclaimable*/) override { return {}; }
  Served load(const Loading& loading) override {
    if (++loads_ > 1) {
      throw FileError("it is loaded again");
    }
    loading.on_failure(std::make_exception_ptr(DeviceError("the card is gone")));
    return {};
  }
  void unload(bool /*keeps_prompts*/) override {}
  [[nodiscard]] Footprint footprint() const override { return {}; }

 private:
  int& loads_;
};

/// Stops the pool once it is answered.
class LastClient final : public http::Exchange {
 public:
  explicit LastClient(ModelPool& pool) : pool_(pool) {}

  void respond(http::Response response) override {
    complaint = response.complaint;
    stop();
  }
  void offload(std::function<void()> /*task*/) override {}
  void stream(std::string /*events*/) override {}
  void end_stream() override {}
  void stream_bytes(std::string /*type*/, std::string /*bytes*/) override {}
  void break_off() override {}
  void defer(std::function<void()> /*task*/) override {}
  void on_abandon(std::function<void()> /*task*/) override {}

  std::string complaint;

 private:
  /// On another thread, since the pool calls an exchange under its lock.
  void stop() {
    stopped_ = std::async(std::launch::async, [this] { pool_.stop(); });
  }

  ModelPool& pool_;
  std::future<void> stopped_;
};

TEST(ModelPool, DoesNotLoadAPinnedModelAgainOnceItsDeviceHasFailed) {
  int loads = 0;
  Offer offer{.host = [&] { return std::make_unique<FailingModel>(loads); }};
  offer.model.source = hub::Source::flag;
  ModelPool pool({offer}, {});
  pool.start();
  const auto client = std::make_shared<LastClient>(pool);
  pool.use({}, client, [](auto&&...) {});
  EXPECT_THROW(pool.run([] {}), DeviceError);
  EXPECT_EQ(loads, 1);
  EXPECT_THAT(client->complaint, testing::HasSubstr("the card is gone"));
}

}  // namespace
}  // namespace kamerton::server
