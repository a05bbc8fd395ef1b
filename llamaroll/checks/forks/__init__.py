"""Guards somebody's own llama.cpp tree against getting worse, and hands it the fixes that it needs."""
