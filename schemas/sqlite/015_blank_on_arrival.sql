-- Only PostgreSQL has roles.
SELECT 1;
