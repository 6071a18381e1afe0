format_version: 1
description: >-
  For corpora with many versions of one text, such as crawls, templates and revisions. Vetoes candidates that share most
  of their wording with a positive. Measured gain in nDCG@10 over in-batch negatives: +3.6 on clinc150, which has many
  false negatives, and +5.0 on medquad, which has few. That is level with the defaults; no crawl was measured.
miner:
  near_duplicates: 0.6
