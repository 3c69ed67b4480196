site_name: durable

# docs/index.md lists the same pages in the same order.
nav:
  - Contents: index.md
  - Tasks:
      - cached-functions.md
      - rate-limited-api.md
      - cache-batches.md
      - approval.md
      - fixing-a-run.md
      - testing.md
      - applications.md
      - long-runs.md
      - large-jobs.md
      - deploying.md
  - Coming from:
      - from-joblib.md
      - from-aws-sdk.md
      - from-temporal-or-dbos.md
  - Reference:
      - replay.md
      - operations.md
      - parallel.md
      - workers.md
      - asyncio.md
      - flows.md
      - serialization.md
      - retry.md
      - caching.md
      - cached-maps.md
      - command-line.md
      - observers.md
      - limits.md
      - performance.md
      - glossary.md
  - For contributors:
      - architecture.md
      - contributing.md
