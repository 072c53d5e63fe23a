package policy

import (
	"fmt"
	"strings"
	"testing"
)

func show(all Outdated) string {
	var names []string
	for _, key := range all.Keys {
		names = append(names, string(key))
	}
	for _, g := range all.Groups {
		names = append(names, fmt.Sprintf("%s* of %s", g.Start, g.Rule.Name))
	}
	return strings.Join(names, ", ")
}

func TestAGroupIsFollowedToEveryRuleThatItCanReach(t *testing.T) {
	c := mustParse(t, asideRules(
		`prefix: "product:", params: "<cat:int>:<name:text>", also_invalidate: ["cat:<cat>:page:*", "name:<name>"]`,
		`prefix: "cat:", params: "<cat:int>:page:<page:int>", also_invalidate: ["html:<cat>:<page>", "top:<cat>", "rss:<page>:<cat>"]`,
		`prefix: "cat:", params: "<cat:int>:page:<page:int>:print"`,
		`prefix: "cat:", params: "<cat:int>:title"`,
		`prefix: "html:"`,
		`prefix: "rss:", params: "<page:int>:<cat:int>"`,
	))
	equal(t, show(c.Follow(0, [][]byte{[]byte("product:5:*")}, nil)), "product:5:*, name:*, top:5, "+
		"cat:5:page:* of cat:<cat:int>:page:<page:int>, cat:5:page:* of cat:<cat:int>:page:<page:int>:print, "+
		"html:5:* of html:*, rss:* of rss:<page:int>:<cat:int>")
	equal(t, show(c.Follow(0, [][]byte{[]byte("cat:5:page:2")}, nil)), "cat:5:page:2, html:5:2, top:5, rss:2:5")
	equal(t, c.GroupsOf(c.Rules[1]), [][]string{{"cat:", ":page:"}})
	equal(t, c.GroupsOf(c.Rules[4]), [][]string{{"html:", ":"}})
	equal(t, len(c.GroupsOf(c.Rules[3])), 0)

	indexed, err := c.Indexed()
	if err != nil {
		t.Fatal(err)
	}
	equal(t, indexed.GroupsOf(indexed.Rules[4]), [][]string{{"html:", ":"}})
}

func TestAGroupThatCanHaveNoMemberIsDropped(t *testing.T) {
	c := mustParse(t, asideRules(`prefix: "cat:", params: "<cat:int>:<id:uuid>:<tag:text>:page:<page:int>"`))
	const id = "123e4567-e89b-12d3-a456-426614174000"
	for start, fits := range map[string]bool{
		"ca": true, "cat:": true, "cat:-": true, "cat:5:": true, "cat:5:123e4567-": true, "cat:5:" + id + ":a:": true, "cat:5:" + id + ":a:page:": true,
		"dog:": false, "cat:x:": false, "cat:05:": false, "cat:5;": false, "cat:5:x:": false, "cat:5:" + id + "::page:": false, "cat:5:" + id + ":a:page:1:": false,
	} {
		if got := len(c.Follow(0, nil, []Group{{c.Rules[0], start}}).Groups) == 1; got != fits {
			t.Errorf("%s* can have members: %v, want %v", start, got, fits)
		}
	}
}

func TestAGroupThatCannotWorkIsRefusedWithItsCause(t *testing.T) {
	config := func(dependent, trigger, chained string) string {
		return "sources: {pg: {url: 'postgres://h/d'}}\n" + asideRules(
			`prefix: "p:", params: "<id:int>", also_invalidate: ["`+dependent+`"]`,
			`prefix: "cat:", params: "<cat:int>:p<page:int>", also_invalidate: ["`+chained+`"], invalidate_on: [{source: pg, table: t, key: "`+trigger+`"}]`,
			`prefix: "lock:", lock: {}`,
		)
	}
	for _, group := range []string{"cat:<id>:p*", "cat:<id>:*", "cat:*", "cat:7:p*"} {
		mustParse(t, config(group, group, "top"))
	}
	for group, cause := range map[string]string{
		"*": "no separator before its *", "cat:<id>*": "no separator before its *", "cat:*:p*": "not at its end", "cat:7*": "in the middle of a word",
	} {
		for _, text := range []string{config(group, "cat:*", "top"), config("x", group, "top")} {
			if _, err := Parse("f.yaml", []byte(text)); err == nil || !strings.Contains(err.Error(), cause) {
				t.Errorf("got %v, want %q, for:\n%s", err, cause, text)
			}
		}
	}
	for text, cause := range map[string]string{
		config("other:<id>:*", "cat:*", "top"):           "is a group under no cache rule",
		config("lock:<id>:*", "cat:*", "top"):            "falls under the lock rule",
		config("p:*", "cat:*", "top"):                    "closes a cycle",
		config("x", "cat:<id>:q:*", "top"):               "cannot fit the rule's params",
		config("x", "cat:<id>:p*", "plain:<cat>:<page>"): `cannot be found for the group "cat:<id>:p*"`,
	} {
		if _, err := Parse("f.yaml", []byte(text)); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want %q, for:\n%s", err, cause, text)
		}
	}
}

func TestOnlyRulesThatShowRowsHaveSpellings(t *testing.T) {
	const load, follows = `ttl: 1m, load: {source: pg, query: "SELECT 1"}`, `invalidate_on: [{source: pg, table: t, key: "k:<a>"}]`
	for settings, want := range map[string]bool{
		`params: "<a:text>", ` + load:                   true,
		`params: "<a:text>", ` + follows:                true,
		`params: "<a:text>", exact_keys: true, ` + load: false,
		`params: "<a:uuid>", ` + load:                   false,
		`params: "<a:text>"`:                            false,
	} {
		c := mustParse(t, "sources: {pg: {url: 'postgres://h/d'}}\n"+asideRules(`prefix: "k:", `+settings))
		if got := c.Rules[0].HasSpellings(); got != want {
			t.Errorf("%s has spellings: %v, want %v", settings, got, want)
		}
	}
}
