-- Shares a route's health, which health.rs keeps.

compare_and_set(KEYS[1])
return REPLY
