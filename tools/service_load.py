#!/usr/bin/env python3
"""Checks the service under load. docs/serve.md says what is measured."""

import sys

from benchmarks.service_load import main

if __name__ == "__main__":
    sys.exit(main())
