package policy

import (
	"errors"
	"strings"
)

// read reads the section redis, and the flag --redis. It returns the addresses that the proxy will dial first, in the form of
// the setting listen, so that the caller can refuse a proxy that would relay to itself.
func (r *Redis) read(from setting, flag string) []string {
	address, _ := parseRedisURL(r.URL) // the default is valid
	var passwordFile, tls, sentinel, cluster setting
	parse := func(s string) (redisAddress, error) {
		address, err := parseRedisURL(s)
		if address.userAlone && !passwordFile.isSet() {
			// redis-cli would take the word for a password, and go-redis would ignore it.
			err = errors.New("has one word before the @: write :password@ or user:password@, or set password_file")
		}
		return address, err
	}
	valid := true
	from.section(func(s *section) {
		url := s.get("url")
		passwordFile = s.get("password_file")
		read(passwordFile, &r.PasswordFile, s.reader.parsePath)
		valid = readURL(url, &address, parse) || !url.isSet()
		read(s.get("timeout"), &r.Timeout, parseDuration)
		tls, sentinel, cluster = s.get("tls"), s.get("sentinel"), s.get("cluster")
		tls.section(r.TLS.read)
		sentinel.section(r.readSentinel)
		cluster.section(func(s *section) { r.Cluster = &Cluster{Addrs: readAddrs(s, "127.0.0.1:7000")} })
	})
	if !override(from.reader, "--redis", flag, &address, parse) || !valid {
		return nil
	}
	r.URL, r.DB = address.url, address.db
	r.TLS.InsecureSkipVerify = r.TLS.InsecureSkipVerify || address.skipVerify
	if passwordFile.isSet() && address.hasPassword {
		passwordFile.failf("cannot stand beside the password in Redis's URL: keep one of the two")
	}
	if r.TLS.InsecureSkipVerify && r.TLS.CA != "" {
		tls.failf("has a ca, but verification is turned off: keep one of the two")
	}
	if tls.isSet() && !address.tls && (r.Sentinel == nil || !r.Sentinel.TLS) {
		tls.failf("has no effect unless Redis's URL starts with rediss://: change the URL, or remove this")
	}
	if strings.HasPrefix(address.listen, "unix:") {
		const where = "with a unix:// URL, which names one server"
		sentinel.refuse(where)
		cluster.refuse(where)
	}
	switch {
	case r.Sentinel != nil && r.Cluster != nil:
		cluster.failf("cannot stand beside sentinel: keep one of the two")
	case r.Sentinel != nil:
		return r.Sentinel.Addrs
	case r.Cluster != nil:
		if r.DB != 0 {
			cluster.failf("has only database 0, and Redis's URL names another: remove the number from the URL")
		}
		return r.Cluster.Addrs
	}
	return []string{address.listen}
}

func (t *RedisTLS) read(s *section) {
	read(s.get("ca"), &t.CA, s.reader.parsePath)
	read(s.get("server_name"), &t.ServerName, parseServerName)
	read(s.get("insecure_skip_verify"), &t.InsecureSkipVerify, parseBool)
	if cert, key := s.get("cert"), s.get("key"); cert.isSet() || key.isSet() {
		read(cert.required("cert: client.pem"), &t.Cert, s.reader.parsePath)
		read(key.required("key: client-key.pem"), &t.Key, s.reader.parsePath)
	}
}

func parseServerName(s string) (string, error) {
	if s = strings.TrimSpace(s); s == "" || !hostSyntax.MatchString(s) || isHostPort(s) {
		return "", errors.New("is not a host's name: write the one in Redis's certificate, with no port")
	}
	return s, nil
}

func (r *Redis) readSentinel(s *section) {
	r.Sentinel = &Sentinel{}
	read(s.get("master").required("master: mymaster"), &r.Sentinel.Master, parseMaster)
	r.Sentinel.Addrs = readAddrs(s, "127.0.0.1:26379")
	username, password := s.get("username"), s.get("password")
	if read(username, &r.Sentinel.Username, parseText) {
		password.required("password: ${SENTINEL_PASSWORD}")
	}
	read(password, &r.Sentinel.Password, parseText)
	read(s.get("tls"), &r.Sentinel.TLS, parseBool)
}

func parseMaster(s string) (string, error) {
	if s = strings.TrimSpace(s); s == "" {
		return "", errors.New("is empty: write the name under which the Sentinels monitor the primary")
	}
	return s, nil
}

func readAddrs(s *section, example string) []string {
	list := s.get("addrs").required(`addrs: ["` + example + `"]`)
	items := list.items()
	if list.isSet() && len(items) == 0 && (list.node.kind == listNode || list.node.kind == nullNode) {
		list.failf(`is empty: write at least one address, such as ["%s"]`, example)
	}
	addrs := make([]string, len(items))
	for i, item := range items {
		read(item, &addrs[i], func(s string) (string, error) {
			if s = strings.TrimSpace(s); !isHostPort(s) {
				return "", errors.New("is not an address: write host:port, such as " + example)
			}
			return s, nil
		})
	}
	return addrs
}
