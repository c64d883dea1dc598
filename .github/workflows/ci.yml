# .ci/run and .ci/full need Debian 12, micromamba and the public test data beside the checkout, and
# keep their caches on the machine. To prepare such a runner, see
# docs/internals/development.md.
name: CI

# Not pull requests: their code would run on the project's own machine.
on:
  push:
  schedule:
    - cron: "0 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: [self-hosted, linux, x64]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
        with:
          # The linter compares with an earlier commit.
          fetch-depth: 0
          persist-credentials: false
      - run: .ci/run
      - if: github.event_name != 'push'
        run: .ci/full
