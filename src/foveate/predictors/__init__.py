"""What training learns about attention: profiles, and predictors of the keys that matter."""
