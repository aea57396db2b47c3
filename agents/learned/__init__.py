"""The default agent: a pretrained policy that PPO tunes, and that writes openings to finish."""
