"""The rules for warnings about values, which compare the fingerprints that ranks have taken."""
