# A site's rules, at their defaults. Save this as policy.yaml in the state directory, or pass --policy.
# The site refuses any study or message outside them. docs/privacy.md explains each key.

largest_epsilon: 8  # For all the models of one study together.
lifetime_epsilon: 20  # For all studies on this data together.
delta: 1.0e-5

fewest_partners: 2  # The minimum number of other sites in any unmasked aggregate.
partners: []  # Partners' fingerprints. Once one is listed, no key is trusted on first use.
colluding_sites: 1  # The noise must hold even if this many partners collude with the coordinator.
local_noise: false  # Add all of the noise here, at a cost in accuracy, rather than a fraction.

smallest_group: 5  # No result is reported for fewer subjects.
share_site_results: false  # Let this site's own test result be sent, in a study without privacy.

allow_non_private: false
allow_unmasked: false
