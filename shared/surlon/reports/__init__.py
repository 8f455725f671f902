"""What a study leaves for people to read: tables, charts and pages."""
