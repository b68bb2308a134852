"""The stored formats: reports and baselines. `render` turns them into output for people."""
