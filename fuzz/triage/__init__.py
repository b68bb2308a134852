"""From a failing case to a finding: reproduce it and shrink it."""
