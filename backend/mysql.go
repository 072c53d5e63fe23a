package backend

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"database/sql/driver"
	"errors"
	"fmt"
	"math/big"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/go-sql-driver/mysql"

	"github.com/cacheproxy/cacheproxy/policy"
)

// The server's error numbers.
const (
	mysqlShuttingDown     = 1053
	mysqlNeedsPrepare     = 1615
	mysqlConnectionKilled = 1927
	mysqlIdleTooLong      = 4031
)

func mysqlDialer(source *policy.Source) (dialFunc, error) {
	config, err := parseMySQLURL(source.URL)
	if err != nil {
		return nil, err
	}
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context) (connection, error) {
		conn, err := connect(ctx, connector)
		if err != nil {
			return nil, err
		}
		c := &mysqlConn{driverConn: conn, connector: connector}
		c.toCell = func(value driver.Value, typeName string) cell { return mysqlCell(value, typeName, config.Loc) }
		// Closing the rows would read them all, and ignore the context while it does.
		c.abandon = func(driver.Rows) { c.abandoned = true }
		c.session, err = c.queryText(ctx,
			"SELECT CONCAT(id, ' ', HEX(host)) FROM information_schema.processlist WHERE id = CONNECTION_ID()")
		if err != nil {
			c.close()
			return nil, err
		}
		return c, nil
	}, nil
}

func parseMySQLURL(address string) (*mysql.Config, error) {
	u, err := url.Parse(address)
	if err != nil {
		return nil, errors.New("the URL is not valid") // net/url's error would quote it
	}
	config := mysql.NewConfig()
	config.User, config.Net, config.Addr = u.User.Username(), "tcp", u.Host
	config.Passwd, _ = u.User.Password()
	config.DBName = strings.TrimPrefix(u.Path, "/")
	config.TLSConfig = "preferred"
	config.Logger = &mysql.NopLogger{}
	// The server sends a TIMESTAMP in the session's time zone, and does not say which that is.
	config.Params = map[string]string{"time_zone": "'+00:00'"}
	config.Params["autocommit"] = "1" // whatever the server's default: nothing here sends COMMIT
	if err := config.Apply(mysql.TinyInt1IsBool(false)); err != nil {
		return nil, err
	}
	options, err := url.ParseQuery(strings.ReplaceAll(u.RawQuery, "+", "%2B")) // as in time_zone=+02:00
	if err != nil {
		return nil, errors.New("the URL's options are not valid: write ?name=value&name=value")
	}
	for name := range options {
		if err := setMySQLOption(config, name, options.Get(name)); err != nil {
			return nil, fmt.Errorf("URL option %s: %w", name, err)
		}
	}
	return config, nil
}

func setMySQLOption(config *mysql.Config, name, value string) (err error) {
	switch name {
	case "socket":
		config.Net, config.Addr = "unix", value
	case "tls":
		config.TLSConfig = value
	case "tls_ca":
		config.TLS = &tls.Config{RootCAs: x509.NewCertPool()}
		pem, err := os.ReadFile(value)
		if err == nil && !config.TLS.RootCAs.AppendCertsFromPEM(pem) {
			err = errors.New("the file holds no PEM certificate")
		}
		return err
	case "time_zone":
		if t, notOffset := time.Parse("-07:00", value); notOffset == nil {
			_, offset := t.Zone()
			config.Loc = time.FixedZone(value, offset)
		} else if config.Loc, err = time.LoadLocation(value); err != nil {
			return err
		}
		config.Params["time_zone"] = "'" + value + "'"
	case "tinyInt1IsBool":
		on, err := strconv.ParseBool(value)
		return errors.Join(err, config.Apply(mysql.TinyInt1IsBool(on)))
	default:
		return errors.New("it is unknown: the options are socket, tls, tls_ca, time_zone and tinyInt1IsBool")
	}
	return nil
}

type mysqlConn struct {
	driverConn
	connector driver.Connector
	// session is the connection's id and, in hex, its client address as the server sees it. After a
	// restart, or behind a load balancer, the id alone may be someone else's.
	session   string
	abandoned bool // in the middle of a result
}

func (c *mysqlConn) query(ctx context.Context, s statement, into sink) error {
	err := c.driverConn.query(ctx, s, into)
	if serverErr, ok := errors.AsType[*mysql.MySQLError](err); ok && !into.hasRows() {
		switch serverErr.Number {
		case mysqlNeedsPrepare:
			return c.driverConn.query(ctx, s, into)
		case mysqlShuttingDown, mysqlConnectionKilled, mysqlIdleTooLong:
			_ = c.conn.Close() // the server is about to
		}
	}
	return err
}

func (c *mysqlConn) columns(ctx context.Context, q policy.Query) ([]string, error) {
	return columnsByRunning(ctx, c, q)
}

func (c *mysqlConn) ping(ctx context.Context) error {
	_, err := c.queryText(ctx, "SELECT 1")
	return err
}

// usable has the driver look at the socket, which is all that its ResetSession does.
func (c *mysqlConn) usable() bool {
	return !c.abandoned && c.conn.(driver.SessionResetter).ResetSession(context.Background()) == nil
}

func (c *mysqlConn) close() {
	running := c.abandoned || !c.conn.IsValid()
	_ = c.conn.Close()
	if running && c.session != "" {
		ctx, cancel := context.WithTimeout(context.Background(), cancelGrace)
		defer cancel()
		c.kill(ctx)
	}
}

// kill ends the session from another one, and waits until it is gone. The server does not notice
// a closed socket before it has rows to send.
func (c *mysqlConn) kill(ctx context.Context) {
	killer, err := connect(ctx, c.connector)
	if err != nil {
		return
	}
	defer killer.conn.Close()
	id, host, _ := strings.Cut(c.session, " ")
	find := fmt.Sprintf("SELECT id FROM information_schema.processlist WHERE id = %s AND HEX(host) = '%s'", id, host)
	for pause := time.Millisecond; ; pause *= 2 {
		if found, err := killer.queryText(ctx, find); err != nil || found == "" {
			return
		}
		_, _ = killer.queryText(ctx, "KILL "+id) // the next look tells whether it worked
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
}

func mysqlCell(value driver.Value, typeName string, zone *time.Location) cell {
	text, ok := value.([]byte)
	if !ok {
		return plainCell(value)
	}
	switch typeName {
	case "BINARY", "VARBINARY", "TINYBLOB", "BLOB", "MEDIUMBLOB", "LONGBLOB", "GEOMETRY", "VECTOR":
		return cell{binaryKind, text}
	case "JSON", "UNSIGNED BIGINT":
		return cell{jsonKind, text}
	case "DECIMAL":
		for len(text) > 1 && text[0] == '0' && text[1] != '.' { // ZEROFILL
			text = text[1:]
		}
		return cell{jsonKind, text}
	case "BIT":
		return cell{jsonKind, new(big.Int).SetBytes(text).Append(nil, 10)}
	case "DATE", "DATETIME", "TIMESTAMP":
		if len(bytes.Trim(text, "0-: .")) == 0 { // the zero date, which stands for none
			return cell{}
		}
		return timestampCell(text, zone)
	}
	return cell{textKind, text}
}
