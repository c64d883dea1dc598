# .ci/run needs Debian 12, nvcc, micromamba and the public test data beside the checkout, and keeps
# its caches on the machine. docs/development.md says how to prepare such a runner.
name: CI

# Not pull requests: their code would run on the project's own machine.
on:
  push:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: [self-hosted, linux, x64]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: .ci/run
