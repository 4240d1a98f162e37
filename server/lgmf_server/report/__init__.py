"""Result files, including report.html, which is self-contained and identifies no subject."""
