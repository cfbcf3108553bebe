# Copy to .github/workflows/. Set the repository variable PLANC_SOURCE to what pip should install: git+URL@COMMIT.
name: Pruning

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

env:
  PLAN: plans/plan.json
  MODEL: model.onnx
  GOLDEN: model.golden

jobs:
  prune:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - name: Install planc
        run: pip install "$PLANC_SOURCE"
        env:
          PLANC_SOURCE: ${{ vars.PLANC_SOURCE }}
      - name: Validate the plan
        run: planc validate "$PLAN"
      # The report comes before the check, so that it is there to read when the graph has drifted.
      - name: Report
        run: |
          planc report "$MODEL" --plan "$PLAN" --format markdown >> "$GITHUB_STEP_SUMMARY"
          planc report "$MODEL" --plan "$PLAN" -o report.html
      - uses: actions/upload-artifact@v4
        with:
          name: planc-report
          path: report.html
      - name: Compare with the golden graph
        run: planc check "$PLAN" "$MODEL" --golden "$GOLDEN"
