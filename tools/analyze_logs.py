#!/usr/bin/env python3
"""Plots and times training logs. See docs/logs.md."""

import sys

from edgedet.cli.logs import main

if __name__ == "__main__":
    sys.exit(main())
