-- psql runs this once, as the superuser, when the database's volume is new.
\getenv password DB_PASSWORD

-- invalidate_on needs a role that may replicate, owns the table and may create a publication.
CREATE ROLE app LOGIN REPLICATION PASSWORD :'password';
GRANT CREATE ON DATABASE shop TO app;

CREATE TABLE users (
    id    bigint PRIMARY KEY,
    name  text NOT NULL,
    email text NOT NULL
);
ALTER TABLE users OWNER TO app;

INSERT INTO users
SELECT n, 'User ' || n, 'user' || n || '@example.com' FROM generate_series(1, 1000) AS n;
