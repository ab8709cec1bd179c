name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.11", "3.12", "3.13", "3.14"]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      VERSION: ${{ matrix.python }}
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - run: ./dev wheel "$VERSION"
      - name: Check the wheel in a new environment
        run: |
          "build/wheel/python$VERSION/bin/python" -m venv "$RUNNER_TEMP/environment"
          "$RUNNER_TEMP/environment/bin/pip" install dist/*.whl jax
          "$RUNNER_TEMP/environment/bin/shardinit" check
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}-${{ runner.arch }}
          path: dist/*.whl
          if-no-files-found: error
