// Package mysql is the driver for MySQL and MariaDB. It loads rows, and follows the binary log.
package mysql

import (
	"bytes"
	"cmp"
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/go-sql-driver/mysql"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/cell"
	"github.com/cacheproxy/cacheproxy/backend/internal/sqlconn"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// typesLife is how long a connection trusts what it has found out about a query's types. The server does not announce a change.
const typesLife = 10 * time.Second

// Driver implements [backend.Driver].
type Driver struct{}

// Dialer reads the URL's options, and the files that they name.
func (Driver) Dialer(source *policy.Source) (backend.Dialer, error) {
	config, err := parseURL(source.URL)
	if err != nil {
		return nil, err
	}
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return nil, err
	}
	zones := new(zoneCache)
	return func(ctx context.Context) (backend.Conn, error) {
		c := &conn{connector: connector, location: config.Loc, errors: mysqlErrors, json: map[string]*jsonColumns{}, operands: map[string]operands{}, unions: map[string]*union{}}
		greeted, err := c.connect(ctx, config)
		switch {
		case errorNumber(err) == errUnknownTimeZone:
			return nil, fmt.Errorf("%w: write an offset such as +02:00, or load the server's time zone tables", err)
		case slices.Contains(noRoom, errorNumber(err)):
			return nil, fmt.Errorf("%w: %w", backend.ErrTooManyConnections, err)
		case err != nil:
			return nil, err
		}
		zoneName, err := c.readSession(ctx, greeted)
		if err == nil && config.Params["time_zone"] == "" {
			if c.serverZone, err = zones.get(ctx, c, zoneName); !c.serverZone.isUTC() {
				c.location = nil
			}
		}
		if err != nil {
			c.Close()
			return nil, err
		}
		return c, nil
	}, nil
}

type conn struct {
	*sqlconn.Conn
	connector  driver.Connector
	errors     errorList
	location   *time.Location          // of a DATETIME: the URL's time_zone, UTC if that is the server's, or else nil
	serverZone zone                    // nil if the URL has a time_zone
	json       map[string]*jsonColumns // by SQL; empty on MySQL, which tells JSON from text by itself
	operands   map[string]operands     // by the query's SQL
	unions     map[string]*union       // by the query's SQL
	mariaDB    bool
	// id is the server's number for the connection, and host is the client's address as the server sees it,
	// in hex. After a restart, or behind a load balancer, the number alone may be someone else's. Both are empty behind a router.
	id, host    string
	abandoned   bool // in the middle of a result
	metZeroDate bool
}

func (c *conn) connect(ctx context.Context, config *mysql.Config) (greeting, error) {
	greeted := new(greeting)
	config = config.Clone()
	config.DialFunc = greeted.dial
	connector, err := mysql.NewConnector(config)
	if err == nil {
		c.Conn, err = sqlconn.Connect(ctx, connector, c)
	}
	return *greeted, err
}

const sessionQuery = `SELECT CONCAT_WS(' ', id, HEX(host), VERSION() LIKE '%MariaDB%', @@time_zone, @@system_time_zone)
FROM information_schema.processlist WHERE id = CONNECTION_ID()`

func (c *conn) readSession(ctx context.Context, greeted greeting) (zoneName string, _ error) {
	text, err := c.QueryText(ctx, sessionQuery)
	fields := strings.SplitN(text, " ", 4)
	if len(fields) < 4 { // a router may hide the session; then it cannot be killed either
		return "unknown", err
	}
	id, host, isMariaDB, zoneName := fields[0], fields[1], fields[2] == "1", fields[3]
	// A router such as ProxySQL has its own session numbers, reads KILL by those, and shares the server's sessions among
	// its clients. So behind a router nothing is killed, and a cancellation only closes the connection.
	if greeted.names(id) {
		c.id, c.host = id, host
	}
	if isMariaDB {
		c.errors, c.mariaDB = mariaDBErrors, true
	}
	return zoneName, nil
}

func (c *conn) Query(ctx context.Context, s backend.Statement, into backend.RowSink) error {
	// read_only does not stop a privileged user, whose sale would stay behind on a server that is being replaced.
	// Behind a router this check is skipped, since the router may send it to a replica and the write to the primary.
	if s.Write && c.id != "" {
		if server, err := c.Server(ctx); err != nil || server.ReadOnly {
			return cmp.Or(err, errReadOnly)
		}
	}
	c.doubtOperands(s)
	err := c.query(ctx, s, into)
	if errorNumber(err) == errNeedsPrepare && !into.HasRows() {
		err = c.query(ctx, s, into)
	}
	if slices.Contains(c.errors.closing, errorNumber(err)) {
		_ = c.Driver.Close()
	}
	return err
}

func (c *conn) query(ctx context.Context, s backend.Statement, into backend.RowSink) (err error) {
	if s.Args, err = c.matchOperands(ctx, s); err != nil {
		return err
	}
	marked, err := c.jsonColumnsOf(ctx, s)
	if err != nil {
		return err
	}
	return c.Run(ctx, s.SQL(sqlconn.Placeholder), s, marked.onTheWayTo(into))
}

func (c *conn) Ping(ctx context.Context) error {
	_, err := c.QueryText(ctx, "SELECT 1")
	return err
}

// serverStateQuery also asks for innodb_read_only, which is all that marks Aurora's readers.
// MariaDB may print OFF where MySQL prints 0.
const serverStateQuery = `SELECT CONCAT_WS(' ', REPLACE(CONCAT(@@read_only, @@innodb_read_only), 'OFF', '0') <> '00', @@server_id, @@port, @@hostname)`

var errReadOnly = errors.New("the server is read-only")

func (c *conn) Server(ctx context.Context) (backend.Server, error) {
	text, err := c.QueryText(ctx, serverStateQuery)
	if c.Rejects(err, backend.Statement{}) { // The server only resembles MySQL, and lacks these variables.
		return backend.Server{}, nil
	}
	readOnly, id, _ := strings.Cut(text, " ")
	return backend.Server{ID: id, ReadOnly: readOnly == "1"}, err
}

// Usable calls the library's ResetSession, which only checks whether the server has closed the socket.
func (c *conn) Usable() bool {
	return !c.abandoned && c.Driver.ResetSession(context.Background()) == nil
}

// rewritten matches a query with an order, groups or a subquery, which on MariaDB must be prepared for each load.
// MariaDB optimizes such a statement for the values of its first run, and keeps some of the result. After a run with 1,
// "a = ? OR a = 1 ORDER BY v, a" is no longer sorted by a. A second run can also fail to find a subquery's column.
var rewritten = regexp.MustCompile(`(?is)\b(order|group|partition)\b|\bselect\b.*\bselect\b`)

func (c *conn) Reusable(s backend.Statement) bool {
	return !c.mariaDB || !rewritten.MatchString(s.Query.SQL)
}

// Abandon gives up the connection. Closing the rows instead would read them all, and ignore the context meanwhile.
func (c *conn) Abandon(driver.Rows) { c.abandoned = true }

func (c *conn) Close() {
	running := c.abandoned || !c.Driver.IsValid()
	_ = c.Driver.Close()
	if running && c.id != "" {
		ctx, cancel := context.WithTimeout(context.Background(), backend.CloseTimeout)
		defer cancel()
		c.kill(ctx)
	}
}

// kill ends the session from another one, and waits until it is gone. The server does not notice
// a closed socket before it has rows to send.
func (c *conn) kill(ctx context.Context) {
	killer, err := sqlconn.Connect(ctx, c.connector, c)
	if err != nil {
		return
	}
	defer killer.Driver.Close()
	find := fmt.Sprintf("SELECT id FROM information_schema.processlist WHERE id = %s AND HEX(host) = '%s'", c.id, c.host)
	for pause := time.Millisecond; ; pause *= 2 {
		if found, err := killer.QueryText(ctx, find); err != nil || found == "" {
			return
		}
		_, _ = killer.QueryText(ctx, "KILL "+c.id) // the next look tells whether it worked
		wake.Sleep(ctx, pause)
	}
}

func (*conn) ColumnTypeQuery(schema, table, column string) string {
	return fmt.Sprintf("SELECT column_type FROM information_schema.columns WHERE %s AND column_name = '%s'", isTable(schema, table), column)
}

// isTable is a condition on information_schema. The names are letters, digits and underscores.
func isTable(schema, table string) string {
	in := "DATABASE()"
	if schema != "" {
		in = "'" + schema + "'"
	}
	return fmt.Sprintf("table_schema = %s AND table_name = '%s'", in, table)
}

func (c *conn) Cell(value driver.Value, typeName string) backend.Cell {
	text, ok := value.([]byte)
	if !ok {
		return sqlconn.PlainCell(value)
	}
	switch typeName {
	case "BINARY", "VARBINARY", "TINYBLOB", "BLOB", "MEDIUMBLOB", "LONGBLOB", "GEOMETRY", "VECTOR":
		return cell.Binary(text)
	case "JSON", "UNSIGNED BIGINT":
		return cell.JSON(text)
	case "DECIMAL":
		for len(text) > 1 && text[0] == '0' && text[1] != '.' { // ZEROFILL
			text = text[1:]
		}
		return cell.JSON(text)
	case "BIT":
		return cell.JSON(new(big.Int).SetBytes(text).Append(nil, 10))
	case "DATE", "DATETIME", "TIMESTAMP":
		if len(bytes.Trim(text, "0-: .")) == 0 { // the zero date, which stands for none
			c.metZeroDate = true
			return backend.Cell{}
		}
		if typeName == "TIMESTAMP" && c.serverZone != nil {
			if wall, err := time.Parse(time.DateTime, string(text)); err == nil {
				return cell.Time(c.serverZone.instant(wall))
			}
		}
		return cell.Timestamp(text, c.location)
	}
	return cell.Text(text)
}
