-- Shares a host's retry budgets, which budget.rs keeps.

compare_and_set(KEYS[1])
return REPLY
