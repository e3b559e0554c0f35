"""Test AUC on real data: MovieTweetings and a sample of Criteo."""
