kamerton_library(engine
  SOURCES engine.cpp media_span.cpp pipeline.cpp placement.cpp pooler.cpp sampler.cpp scheduler.cpp
    sequences.cpp tower.cpp work.cpp
    placement/cached_experts.cpp placement/fit.cpp placement/overrides.cpp
    placement/remedies.cpp placement/report.cpp placement/spare_slots.cpp placement/split.cpp
    placement/unloaded_experts.cpp
    sampling/candidates.cpp sampling/feedback.cpp sampling/filters.cpp sampling/options.cpp
    sampling/radix_sort.cpp sampling/repetition.cpp
    tuner/device_race.cpp tuner/miniature.cpp tuner/random_weights.cpp tuner/sample_track.cpp
    tuner/self_check.cpp tuner/trial.cpp tuner/tuner.cpp
  PUBLIC kamerton::models kamerton::profiles kamerton::registry
  PRIVATE kamerton::tokenizer)

add_subdirectory(cache)
