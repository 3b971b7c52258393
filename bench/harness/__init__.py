"""What the suites share: processes, workloads, timed loops and reports.

The modules that workers import use only persist's released API, because `compare` runs them on another commit.
"""
