# Every lesson as a lone notebook, on the versions in scripts/colab.txt.
name: colab
on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
permissions:
  contents: read
jobs:
  colab:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ hashFiles('data/manifest.json') }}
      - run: make colab
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: colab-lessons
          path: build/colab-lessons
