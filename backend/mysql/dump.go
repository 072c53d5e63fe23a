package mysql

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/go-mysql-org/go-mysql/client"
	protocol "github.com/go-mysql-org/go-mysql/mysql"
	"github.com/go-mysql-org/go-mysql/replication"
	"github.com/klauspost/compress/zstd"
)

// dumpSetup asks for MariaDB's own events, for heartbeats, and for patience with a slow reader.
// Each file's first event says whether the rest have checksums.
const dumpSetup = `SET @master_binlog_checksum = 'NONE', @source_binlog_checksum = 'NONE', @mariadb_slave_capability = 4,
	@master_heartbeat_period = %[1]d, @source_heartbeat_period = %[1]d, net_write_timeout = 86400`

// logEvent is an event of the log. With no BinlogEvent, it stands for one that could not be parsed.
type logEvent struct {
	*replication.BinlogEvent
	decodeRows func() error // fills in a RowsEvent's rows, which are wanted for few tables
}

// dump is a connection on which the server sends its log. The library's BinlogSyncer is not used: on closing, it kills a
// connection by its number, and after a restart of the server that number belongs to another client.
type dump struct {
	socket      net.Conn
	conn        *client.Conn
	fileCreated uint32 // of the file in which it starts

	parser     *replication.BinlogParser
	inner      *replication.BinlogParser // for the events in a compressed transaction, which have no checksums
	decodeRows func() error              // of the event last parsed
}

// openDump asks for the log from an offset on. The server ends any other dump for the same replica ID, unless that is 0.
func openDump(ctx context.Context, control *session, s *server, from logOffset, replicaID uint32) (_ *dump, err error) {
	ctx, cancel := context.WithTimeout(ctx, control.timeout)
	defer cancel()
	config, d := control.config, new(dump)
	address := cmp.Or(config.Addr, "127.0.0.1")
	if _, _, err := net.SplitHostPort(address); err != nil && config.Net == "tcp" {
		address = net.JoinHostPort(strings.Trim(address, "[]"), "3306")
	}
	if d.socket, err = new(net.Dialer).DialContext(ctx, config.Net, address); err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, d.close)
	defer func() {
		if !stop() {
			err = fmt.Errorf("asking for the binary log: %w", ctx.Err())
		}
		if err != nil {
			d.close()
		}
	}()
	dialed := func(context.Context, string, string) (net.Conn, error) { return d.socket, nil }
	d.conn, err = client.ConnectWithDialer(ctx, config.Net, address, config.User, config.Passwd, "", dialed, func(c *client.Conn) error {
		c.ReadTimeout = max(control.timeout, silenceLimit)
		if s.encrypted || config.TLS != nil || !slices.Contains([]string{"preferred", "false", "0"}, strings.ToLower(config.TLSConfig)) {
			c.SetTLSConfig(dumpTLS(config.TLS, config.TLSConfig, address))
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	if err := d.request(s, from, replicaID); err != nil {
		return nil, err
	}
	d.parser, d.inner = d.newParser(s), d.newParser(s)
	for d.fileCreated == 0 {
		data, err := d.readPacket()
		if err != nil {
			return nil, err
		}
		if e := d.parse(d.parser, data); e.BinlogEvent != nil && e.Header.EventType == replication.FORMAT_DESCRIPTION_EVENT {
			d.fileCreated = max(e.Header.Timestamp, 1)
		}
	}
	return d, nil
}

// dumpTLS verifies the server wherever the source's other connections do.
func dumpTLS(withCA *tls.Config, mode, address string) *tls.Config {
	config := &tls.Config{InsecureSkipVerify: mode == "preferred" || mode == "skip-verify"}
	if withCA != nil {
		config = withCA.Clone()
	}
	config.ServerName, _, _ = net.SplitHostPort(address)
	return config
}

func (d *dump) request(s *server, from logOffset, replicaID uint32) error {
	for _, name := range s.identityVariables() {
		result, err := d.conn.Execute("SELECT CONCAT(@@global." + name + ")")
		if err != nil {
			return err
		}
		if value, _ := result.GetString(0, 0); value != s.variables[name] {
			return errors.New("the url leads to more than one server: give invalidate_on a second source whose url leads straight to the primary")
		}
	}
	if _, err := d.conn.Execute(fmt.Sprintf(dumpSetup, time.Second.Nanoseconds())); err != nil {
		return err
	}
	packet := append(make([]byte, 4), protocol.COM_BINLOG_DUMP) // the library fills in the header
	packet = binary.LittleEndian.AppendUint32(packet, uint32(from.offset))
	packet = binary.LittleEndian.AppendUint16(packet, 0) // flags
	packet = binary.LittleEndian.AppendUint32(packet, replicaID)
	d.conn.ResetSequence()
	return d.conn.WritePacket(append(packet, from.file...))
}

func (d *dump) newParser(s *server) *replication.BinlogParser {
	p := replication.NewBinlogParser()
	p.SetFlavor(protocol.MySQLFlavor)
	if s.mariaDB {
		p.SetFlavor(protocol.MariaDBFlavor)
	}
	p.SetRenderJSONAsMySQLText(true)
	p.SetTimestampStringLocation(time.UTC)
	p.SetTableMapOptionalMetaDecodeFunc(func([]byte) error { return nil }) // Only some servers send this metadata, so signedness comes from the catalog.
	p.SetRowsEventDecodeFunc(func(e *replication.RowsEvent, data []byte) error {
		start, err := e.DecodeHeader(data)
		d.decodeRows = func() error { return e.DecodeData(start, data) }
		return err
	})
	return p
}

func (d *dump) readPacket() ([]byte, error) {
	data, err := d.conn.ReadPacket()
	switch {
	case err != nil:
		return nil, err
	case len(data) > 0 && data[0] == protocol.ERR_HEADER:
		return nil, d.conn.HandleErrorPacket(data)
	case len(data) <= replication.EventHeaderSize || data[0] != protocol.OK_HEADER:
		return nil, errors.New("the server has ended the stream")
	}
	return data[1:], nil
}

// The places of two fields in an event's header, and of the checksum's kind before the end of a format description.
const typeAt, sizeAt, checksumKindBeforeEnd = 4, 9, 5

// read gives each event to emit, until the connection ends.
func (d *dump) read(emit func(logEvent)) error {
	for {
		data, err := d.readPacket()
		if err != nil {
			return err
		}
		if replication.EventType(data[typeAt]) != replication.TRANSACTION_PAYLOAD_EVENT {
			emit(d.parse(d.parser, data))
			continue
		}
		header := new(replication.EventHeader)
		if header.Decode(data) != nil || d.unpack(data[replication.EventHeaderSize:], emit) != nil {
			emit(logEvent{})
		}
		emit(logEvent{BinlogEvent: &replication.BinlogEvent{Header: header}})
	}
}

func (d *dump) parse(parser *replication.BinlogParser, data []byte) logEvent {
	defer func() { _ = recover() }() // the library panics on some events that it does not know
	d.decodeRows = nil
	e, err := parser.Parse(data)
	if err != nil {
		return logEvent{}
	}
	if tableMap, ok := e.Event.(*replication.TableMapEvent); ok && usePlainTypes(tableMap) {
		return d.parse(parser, data)
	}
	if e.Header.EventType == replication.FORMAT_DESCRIPTION_EVENT {
		format := slices.Clone(data)
		format[len(format)-checksumKindBeforeEnd] = byte(replication.BINLOG_CHECKSUM_ALG_OFF)
		_, _ = d.inner.Parse(format) // it has just been parsed
	}
	return logEvent{e, d.decodeRows}
}

// unpack emits the events of a compressed transaction one by one. The library would hold them all in memory.
func (d *dump) unpack(body []byte, emit func(logEvent)) error {
	next := func() uint64 {
		n, _, size := protocol.LengthEncodedInt(body)
		body = body[size:]
		return n
	}
	var size, compression uint64
	for field := next(); field != replication.OTW_PAYLOAD_HEADER_END_MARK; field = next() {
		next() // the length of the value, which is a number too
		switch value := next(); field {
		case replication.OTW_PAYLOAD_SIZE_FIELD:
			size = value
		case replication.OTW_PAYLOAD_COMPRESSION_TYPE_FIELD:
			compression = value
		}
	}
	if compression != replication.ZSTD || size == 0 || size > uint64(len(body)) {
		return errors.New("an unknown kind of compressed transaction")
	}
	events, err := zstd.NewReader(bytes.NewReader(body[:size]), zstd.WithDecoderConcurrency(1))
	if err != nil {
		return err
	}
	defer events.Close()
	for {
		var event bytes.Buffer
		if n, err := io.CopyN(&event, events, replication.EventHeaderSize); n == 0 && errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if _, err := io.CopyN(&event, events, int64(binary.LittleEndian.Uint32(event.Bytes()[sizeAt:]))-replication.EventHeaderSize); err != nil {
			return err
		}
		emit(d.parse(d.inner, event.Bytes()))
	}
}

// close may be called from any goroutine.
func (d *dump) close() { _ = d.socket.Close() }
