# Smoke-tests a small model on each pull request, runs the project's own tests against it, and benchmarks it.
name: model
on: pull_request

jobs:
  smoke:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    env:
      MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: hub-${{ env.MODEL }}
      - name: Install txi
        # Set the repository variable TXI_GIT_URL to where you cloned txi from.
        run: pip install "txi-backend[builtin] @ git+$TXI_GIT_URL" pytest
        env:
          TXI_GIT_URL: ${{ vars.TXI_GIT_URL }}
      - name: Does it answer, and sensibly?
        run: txi check "$MODEL" --engine builtin --junit results/check.xml --out results
      - name: Our tests, with TXI_URL and OPENAI_BASE_URL set
        run: txi run "$MODEL" --engine builtin -- pytest
      - name: Benchmark
        run: |
          txi bench "$MODEL" --engine builtin --slo 'ttft.p50<10s' --out results/bench
          txi report results/bench --format markdown >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results
          path: results
