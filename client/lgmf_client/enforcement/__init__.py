"""Everything that decides what leaves a site: policy, consent, accounting and masking."""
