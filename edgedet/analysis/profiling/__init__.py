"""The parts of `edgedet profile`: its records, sensors, table and plot."""
