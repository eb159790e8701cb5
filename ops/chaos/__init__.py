"""Faults on real servers and real processes, judged against what the source served."""
