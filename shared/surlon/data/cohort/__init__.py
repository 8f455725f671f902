"""Patients, their visits, and who takes part at each landmark."""
