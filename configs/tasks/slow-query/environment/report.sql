SELECT sum(cents) FROM orders WHERE customer = 42
