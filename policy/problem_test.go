package policy

import (
	"errors"
	"fmt"
	"strings"
	"testing"
)

func problemsOf(t *testing.T, text string) Problems {
	t.Helper()
	_, err := Parse("f.yaml", []byte(text))
	problems, ok := errors.AsType[Problems](err)
	if !ok {
		t.Fatalf("got %v, want problems, for:\n%s", err, text)
	}
	return problems
}

func TestAWrongFileListsEveryProblemWithItsLine(t *testing.T) {
	equal(t, strings.Split(problemsOf(t, `# comment
rules:
  - prefix: "user:"
    params: "<id:int>"
    load:
      source: shop
      query: |
        SELECT 1
        WHERE :uid = :uid

    ttl: 300
    jiter: 1m
lisen: ":1"
sources:
  shop:
    url: sqlite:a.db
    url: sqlite:b.db
`).Error(), "\n"), []string{
		"f.yaml:7: rules[0].load.query: uses :uid, which is not in params: add <uid:type> there, or use a name that it has",
		"f.yaml:11: rules[0].ttl: has no unit: add ms, s, m, h or d, as in 30s",
		"f.yaml:12: rules[0].jiter: unknown setting: did you mean jitter?",
		"f.yaml:13: lisen: unknown setting: did you mean listen?",
		"f.yaml:17: url: is a duplicate of the key on line 16: keep one of the two",
	})
}

func aliasBomb(level string) string {
	text := "x-0: &a0 {k: v}\n"
	for i := 1; i < 100; i++ {
		text += fmt.Sprintf("x-%d: &a%[1]d %s\n", i, strings.ReplaceAll(level, "*", fmt.Sprintf("*a%d", i-1)))
	}
	return text
}

func TestEachMistakeIsOneProblemThatNamesItsCause(t *testing.T) {
	rule := func(settings string) string {
		return `x-r: &r {prefix: a, params: "<id:int>", ttl: 1m, load: {source: c}}
sources: {c: {custom: true}, pg: {url: "postgres://db"}}
rules: [{<<: *r, ` + settings + `}]`
	}
	for _, c := range []struct{ text, want string }{
		{"- a", "f.yaml:1: must be a mapping"},
		{"listen: 6380", "listen: is not an address"},
		{"listen: a:70000", "listen: is not an address"},
		{"listen:", "listen: has no value"},
		{"listen: 127.0.0.1:6379", "relay to itself"},
		{"admin: 127.0.0.1:6380", "admin: is the address that listen has"},
		{"admin: true", "admin: is not an address"},
		{"protected_mode: maybe", "write true or false"},
		{"tls: {cert: c.pem}", "tls.key: is missing"},
		{"redis: redis://a", "redis: must be a mapping"},
		{"redis: {url: 'http://a'}", "redis.url: has a wrong scheme"},
		{"redis: {url: 'redis://a/x'}", "redis.url: has a wrong scheme, path"},
		{"redis: {url: 'redis://a:99999'}", "redis.url: is not a valid URL"},
		{"redis: {url: '${CP_UNSET}', tls: {ca: a}}", "CP_UNSET is not set"},
		{"redis: {url: '${HOME:-x}'}", "malformed variable"},
		{"redis: {tls: {ca: a}}", "redis.tls: has no effect"},
		{"redis: {url: 'rediss://a', tls: {key: k}}", "redis.tls.cert: is missing"},
		{"redis: {timeout: 0}", "cannot be zero"},
		{"redis: {timeout: -1s}", "out of range"},
		{"redis: {timeout: 999999999d}", "out of range"},
		{"redis: {timeout: 1M}", "is not a duration"},
		{"redis: {sentinel: {master: m}}", "redis.sentinel.addrs: is missing"},
		{"redis: {sentinel: {addrs: ['a:1']}}", "redis.sentinel.master: is missing"},
		{"redis: {sentinel: {master: m, addrs: ['a:1'], username: u}}", "redis.sentinel.password: is missing"},
		{"redis: {url: 'unix:///r.sock', sentinel: {master: m, addrs: ['a:1']}}", "redis.sentinel: has no effect with a unix:// URL"},
		{"redis: {url: 'unix:///r.sock', cluster: {addrs: ['a:1']}}", "redis.cluster: has no effect with a unix:// URL"},
		{"redis: {cluster: {addrs: ['a:1']}, sentinel: {master: m, addrs: ['a:1']}}", "keep one of the two"},
		{"redis: {cluster: {addrs: []}}", "redis.cluster.addrs: is empty"},
		{"redis: {cluster: {addrs: 'a:1'}}", "redis.cluster.addrs: must be a list"},
		{"redis: {cluster: {addrs: [a]}}", "redis.cluster.addrs[0]: is not an address"},
		{"redis: {cluster: {addrs: ['127.0.0.1:6380']}}", "relay to itself"},
		{"redis: {url: 'redis://a/1', cluster: {addrs: ['a:1']}}", "redis.cluster: has only database 0"},
		{"redis: {cluster: {addrs: ['a:1']}}\nrules: [{prefix: a, db: 1}]", "rules[0].db: is not 0"},
		{"local_memory: 5", "is not a size"},
		{"redis: {x-a: 1}", "redis.x-a: unknown setting"},
		{"limits: {request_size: 1024}", "is not a size"},
		{"limits: {request_size: 0MB}", "out of range"},
		{"limits: {total_buffer: 99999999999GB}", "out of range"},
		{"limits: {clients: 0}", "whole number from 1"},
		{"sources: {a: {timeout: 1s}}", "sources.a.url: is missing"},
		{"sources: {a: {url: 'oracle://a'}}", "is not a database URL"},
		{"sources: {a: {url: 'sqlite::memory:'}}", "names no database file"},
		{"sources: {a: {url: 'sqlite:a?mode=ro'}}", "takes no options"},
		{"sources: {a: {custom: true, url: 'sqlite:a'}}", "url: has no effect"},
		{"rules: {prefix: a}", "rules: must be a list"},
		{"rules: [{bypass: true}]", "rules[0].prefix: is missing"},
		{"rules: [{prefix: a, bypass: true, ttl: 1m}]", "ttl: has no effect in a bypass rule"},
		{"rules: [{prefix: a, bypass: true, load: {}}]", "load: has no effect in a bypass rule"},
		{"rules:\n- prefix: {a}\n  bypass: true", "prefix: must be a single value"},
		{"rules:\n- prefix: a:\n  bypass: true", "f.yaml:2: not valid YAML"},
		{"sources: {c: {custom: true}}\nrules: [{prefix: a, ttl: 1m, load: {source: c}}]", "params: is missing"},
		{rule(`prefix: "user:*"`), "not a pattern"},
		{rule(`prefix: "user:<id:int>"`), "move the first <name:type>"},
		{rule(`prefix: "__cp:x"`), "overlaps __cp:"},
		{rule(`prefix: "__c"`), "overlaps __cp:"},
		{rule(`prefix: "", params: "__cp:<a:int>"`), "params: overlaps __cp:"},
		{rule(`params: "<id>"`), "malformed parameter"},
		{rule(`params: "<id:float>"`), "write int, uuid or text"},
		{rule(`params: "<a:int>:<a:int>"`), "appears twice"},
		{rule(`params: "<a:text><b:int>"`), "ambiguous"},
		{rule(`params: "<a:int>0"`), "ambiguous"},
		{rule("db: -1"), "whole number from 0"},
		{rule("jitter: 1m"), "jitter: leaves less than 1ms"},
		{rule("jitter: 100%"), "jitter: leaves no TTL"},
		{rule("jitter: 0.1"), "or write a percentage"},
		{rule("negative_ttl: 2m"), "is above ttl"},
		{rule("negative_value: null"), `in quotes if it is "" or "null"`},
		{rule("local: 10"), "local: has no unit"},
		{rule("load: {source: pgg, query: SELECT 1}"), "did you mean pg?"},
		{rule("load: {source: pg}"), "load.query: is missing"},
		{rule("load: {source: c, query: SELECT 1}"), "load.query: has no effect"},
		{rule("load: {source: pg, query: SELECT 1, as: table}"), "write json, rows, raw, hash or zset"},
		{rule("negative_ttl: 1s, load: {source: pg, query: SELECT 1, as: rows}"), "has no effect with as: rows"},
		{"admin: off\n---\nlisten: :1", "f.yaml:3: a second YAML document"},
		{"admin: off\n---\n---\nlisten: :1", "f.yaml:4: a second YAML document"},
		{"redis:\n\turl: a", "f.yaml:2: not valid YAML"},
		{"listen:\u00a0a:1\nadmin: off", "f.yaml:1: has a no-break space"},
		{"redis:\n\u00a0\u00a0timeout: 1s", "f.yaml:2: has a no-break space"},
		{"x-a: SELECT id\tname", "f.yaml:1: has a tab inside a value"},
		{"x-a: \"SELECT id\tname\"\nadmin: off", "f.yaml:1: has a tab inside a value"},
		{"limits: {clients: 1\t0}", "has a tab inside a value"},
		{"admin: *a", "alias has no anchor"},
		{"x-a: &a [*a]", "alias has no anchor"},
		{"redis: {<<: a}", "merges only mappings"},
		{"admin: !env A", "tags are not supported"},
		{"# caf\xe9", "f.yaml: is not UTF-8"},
		{aliasBomb("[*, *, *]"), "aliases expand to more than 16 MB"},
		{aliasBomb("{a: {<<: *}, b: {<<: *}}"), "aliases expand to more than 16 MB"},
		{"x-a: " + strings.Repeat("[", 10000), "nest more than 64"},
		{strings.Repeat("- ", 10000), "nest more than 64"},
		{strings.Repeat("#", maxFileSize+1), "larger than 2 MB"},
	} {
		if got := problemsOf(t, c.text); len(got) != 1 || !strings.Contains(got.Error(), c.want) {
			t.Errorf("%.200s\ngot:  %v\nwant: %s", c.text, got, c.want)
		}
	}
}

func TestNoProblemShowsAPassword(t *testing.T) {
	t.Setenv("PW", "s3cret")
	for _, text := range []string{
		"redis: {url: 'redis://:s3cret@host:port'}",
		"redis: {url: 'redis://:s3cret%zz@host'}",
		"redis: {url: 'redis://s3cret@host'}",
		"redis: {url: 'redis://host?s3cret=1'}",
		"redis: {url: 'redis://:${PW}@host/x'}",
		"redis: {url: redis://:a,s3cret,s3cret,s3cret@host}",
		"redis: {url: \"redis://:s3cret@host}",
		"redis:\n  url: redis://:s3cret@host\n url: redis://:s3cret@host",
		"redis:\n  url: redis://:s3cret@host\n  url: redis://:s3cret@host",
		"redis:\n  url:redis://:s3cret@host",
		"redis:\n  redis://:s3cret@host: 1",
		"redis:\n  password: s3cret",
		"redis:\n  password: *s3cret",
		"redis:\n  password: !s3cret",
		"redis:\n  password: |s3cret\n",
		"redis:\n  password: @s3cret",
		"redis: {timeout: '${PW}'}",
		"listen: redis://:s3cret@host:1",
		"sources: {a: {url: 'postgres://app:12/s3cret@host/db'}}",
		"sources: {a: {url: 'postgres://app:12?s3cret@host/db'}}",
		"sources: {a: {url: 'postgres://app:12#s3cret@host/db'}}",
		"sources: {a: {url: 'app:s3cret@tcp(host)/db'}}",
		"sources: {a: postgres://app:a,s3cret,b@host}",
		"rules: [{prefix: a, params: '', ttl: 1s, load: {source: 'mysql://a:s3cret@b'}}]",
	} {
		if got := problemsOf(t, text).Error(); strings.Contains(got, "s3cret") {
			t.Errorf("%s\ngave: %s", text, got)
		}
	}
}

func TestRedact(t *testing.T) {
	for url, want := range map[string]string{
		"":                                       "",
		"redis://host:6379/1":                    "redis://host:6379/1",
		"sqlite:shop.db":                         "sqlite:shop.db",
		"postgres://app@host:5432/db":            "postgres://app@host:5432/db",
		"redis://:pw@host":                       "redis://:xxxxx@host",
		"redis://pw@host":                        "redis://xxxxx@host",
		"unix://u:pw@/run/r.sock":                "unix://u:xxxxx@/run/r.sock",
		"mysql://app:p@/?#%zz ://w@host/db":      "mysql://app:xxxxx@host/db",
		"app:pw@tcp(host)/db":                    "app:xxxxx@tcp(host)/db",
		"postgres://app:pw":                      "postgres://app:xxxxx",
		"postgres://h/db?Password=p&w&sslmode=a": "postgres://h/db?Password=xxxxx&sslmode=a",
		"postgres://h/db?sslpassword=pw":         "postgres://h/db?sslpassword=xxxxx",
		"postgres://h:1/db?password=p@w":         "postgres://h:xxxxx",
		"postgres://u:p?password=w@h":            "postgres://u:xxxxx",
		"host=h password = 'p w'":                "host=h password =xxxxx",
	} {
		equal(t, Redact(url), want)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(everySetting)
	f.Add("x-a: &a {b: [c, !!str d]}\n? e\n: >-\n  f\nredis: {<<: [*a]}\n")
	f.Fuzz(func(t *testing.T, text string) {
		c, err := Parse("f.yaml", []byte(text))
		problems, _ := errors.AsType[Problems](err)
		if (c == nil) == (len(problems) == 0) {
			t.Fatalf("got %v and %v", c, err)
		}
		if err != nil && strings.Count(err.Error(), "\n") != len(problems)-1 {
			t.Fatalf("not one problem a line: %q", err)
		}
	})
}
