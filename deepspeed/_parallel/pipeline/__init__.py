"""Pipeline parallelism: the module, its schedules and its links. docs/pipeline.md is the manual."""
