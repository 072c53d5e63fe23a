// Package urlopt knows the options that frameworks put in a database's URL.
package urlopt

// Ignored are the options that tune an application's own library, such as its pool. A source has settings of its own for that.
var Ignored = []string{
	"pool", "timeout", "checkout_timeout", "idle_timeout", "reaping_frequency", "reconnect", "prepared_statements", "advisory_locks", "min_messages", // Rails
	"connection_limit", "pool_timeout", "socket_timeout", "statement_cache_size", "max_connection_lifetime", "max_idle_connection_lifetime", "pgbouncer", // Prisma
	"connect_timeout", "read_timeout", "write_timeout", "use_unicode", "binary_prefix", "prepared_statement_cache_size", // SQLAlchemy
	"keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "parseTime", // libpq, Go
}
