# Smoke-tests a small model on each pull request, runs the project's own tests against it, and benchmarks it
# against the last run on main. Each night, two gates check the deployment itself on a runner with a GPU.
name: model
on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "0 3 * * *"
  workflow_dispatch:

jobs:
  smoke:
    if: github.event_name == 'pull_request' || github.event_name == 'push'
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
      - uses: actions/cache/restore@v4
        with:
          path: baseline
          key: baseline-${{ github.sha }}
          restore-keys: baseline-
      - name: Benchmark
        run: |
          txi bench "$MODEL" --engine builtin --slo 'ttft.p50<10s' --seed 0 --label "$GITHUB_SHA" --out results/bench
          # On a runner of your own, whose speed is steady, add --fail-on-regression 5%.
          if [ -d baseline ]; then
            txi compare baseline results/bench --format markdown >> "$GITHUB_STEP_SUMMARY"
          else
            txi report results/bench --format markdown >> "$GITHUB_STEP_SUMMARY"
          fi
      - name: Keep main's run as the baseline
        if: github.event_name == 'push'
        run: rm -rf baseline && cp -r results/bench baseline
      - uses: actions/cache/save@v4
        if: github.event_name == 'push'
        with:
          path: baseline
          key: baseline-${{ github.sha }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results
          path: results

  # Commit best.yaml from `txi tune`, and answers.json from `txi verify best.yaml --save answers.json`.
  # best.yaml names a local model or a dataset by its absolute path. Commit those too, and make the paths relative.
  deployment:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: self-hosted
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install txi
        run: pip install "txi-backend @ git+$TXI_GIT_URL"
        env:
          TXI_GIT_URL: ${{ vars.TXI_GIT_URL }}
      - name: Are the answers still those that we approved?
        run: txi verify answers.json best.yaml
      - name: Does it withstand long prompts, a spike, hang-ups, a soak and a stop?
        if: ${{ !cancelled() }}
        run: txi stress -c best.yaml --duration 10m --junit results/stress.xml --out results/stress
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: deployment
          path: results
