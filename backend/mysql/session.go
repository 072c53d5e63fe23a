package mysql

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/go-sql-driver/mysql"

	"github.com/cacheproxy/cacheproxy/backend/internal/sqlconn"
)

// silenceLimit is how long the server keeps the session, and so the lock, of a follower that says nothing.
const silenceLimit = 5 * time.Second

// sessionSetup also makes SHOW print definitions in one way, whatever the server's defaults.
const sessionSetup = `SET wait_timeout = %d, lock_wait_timeout = 1, sql_mode = '', sql_quote_show_create = 1, sql_select_limit = 1000000
	/*!80030 , show_gipk_in_create_table_and_information_schema = 1 */`

// session is a feed's connection for everything but reading the log. It never reconnects, since the follower's lock
// ends with the connection. Any goroutine may use it.
type session struct {
	config  *mysql.Config
	timeout time.Duration

	mu   sync.Mutex
	conn sqlconn.DriverConn
}

func openSession(ctx context.Context, url string, timeout time.Duration) (*session, error) {
	config, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	return dialSession(ctx, config, timeout)
}

// another opens a session on whichever server the URL leads to now.
func (s *session) another(ctx context.Context) (*session, error) {
	return dialSession(ctx, s.config, s.timeout)
}

func dialSession(ctx context.Context, config *mysql.Config, timeout time.Duration) (*session, error) {
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	s := &session{config: config, timeout: timeout, conn: conn.(sqlconn.DriverConn)}
	if _, err := s.query(ctx, fmt.Sprintf(sessionSetup, silenceLimit/time.Second)); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

// query returns every row as text, in which NULL is empty.
func (s *session) query(ctx context.Context, sql string) (table [][]string, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	rows, err := s.conn.QueryContext(ctx, sql, nil)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	values := make([]driver.Value, len(rows.Columns()))
	for {
		if err := rows.Next(values); errors.Is(err, io.EOF) {
			return table, nil
		} else if err != nil {
			return nil, err
		}
		row := make([]string, len(values))
		for i, value := range values {
			if value != nil {
				row[i] = string(sqlconn.PlainCell(value).Bytes)
			}
		}
		table = append(table, row)
	}
}

// value returns the first value of a query, or "" if there is no row.
func (s *session) value(ctx context.Context, sql string) (string, error) {
	rows, err := s.query(ctx, sql)
	if len(rows) == 0 {
		return "", err
	}
	return rows[0][0], nil
}

// pairs reads the names and values of SHOW VARIABLES or SHOW STATUS.
func (s *session) pairs(ctx context.Context, sql string) (map[string]string, error) {
	rows, err := s.query(ctx, sql)
	pairs := map[string]string{}
	for _, row := range rows {
		pairs[row[0]] = row[1]
	}
	return pairs, err
}

func (s *session) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.conn.Close()
}
