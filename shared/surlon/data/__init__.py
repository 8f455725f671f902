"""From tables and scans on disk to a cohort of patients and visits."""
