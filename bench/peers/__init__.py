"""Runs farside and its peers side by side, for bench/compare.py and bench/page.py."""
