package policy

import (
	"errors"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/goccy/go-yaml"
	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/lexer"
	"github.com/goccy/go-yaml/parser"
	"github.com/goccy/go-yaml/token"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	maxFileSize     = 2 << 20
	maxExpandedSize = 16 << 20 // with every alias written out
	maxNesting      = 64
	nodeSize        = 8 // the size that each value adds, apart from its text
)

// node is a YAML value with its aliases and merge keys resolved. Every scalar
// is text as typed, so quotes change nothing and 010 stays 010.
type node struct {
	kind   nodeKind
	line   int
	text   string
	items  []*node
	fields []field
	size   int // with every alias written out
}

type nodeKind int

const (
	nullNode nodeKind = iota
	scalarNode
	listNode
	mapNode
)

type field struct {
	key   string
	line  int
	value *node
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// document parses the file. It returns nil after a problem that makes further checks pointless, such as broken YAML.
func (r *reader) document(data []byte) *node {
	if len(data) > maxFileSize {
		r.failf(0, "", "is larger than %d MB, the limit for a configuration file", maxFileSize>>20)
		return nil
	}
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	text := lineEnds.Replace(string(data))
	if err != nil || !utf8.ValidString(text) || strings.Contains(text, "\x00") {
		r.failf(0, "", "is not UTF-8 text: save it as UTF-8")
		return nil
	}
	tokens, ok := r.content(lexer.Tokenize(text))
	if !ok {
		return nil
	}
	file, err := parser.Parse(tokens, 0, parser.AllowDuplicateMapKey())
	if err != nil {
		r.syntaxError(err)
		return nil
	}
	b := builder{reader: r, anchors: map[string]*node{}}
	root := &node{}
	if len(file.Docs) > 0 && file.Docs[0].Body != nil {
		root = b.build(file.Docs[0].Body)
	}
	if b.broken {
		return nil
	}
	return root
}

// Text copied from a web page often has no-break spaces, which YAML and SQL read as part of a word.
var (
	strayNoBreakSpace = regexp.MustCompile(`^(-|[\w<]+:)?\x{A0}|\x{A0}$`)
	errNoBreakSpace   = errors.New("has a no-break space (U+00A0) outside quotes: type an ordinary space")
)

// innerTab finds a tab inside a value. The YAML lexer drops such a tab from an unquoted value, which turns "id<tab>name" into
// "idname", and it misreads what follows one in double quotes.
var innerTab = regexp.MustCompile(`\S *\t[ \t]*\S`)

// content returns the tokens of the file's only document. It makes the checks that cannot be left to the YAML parser, which
// silently drops whatever follows two "---" in a row, and takes quadratic memory for deep nesting.
func (r *reader) content(tokens token.Tokens) (content token.Tokens, ok bool) {
	var depth, dashes, directiveLine int
	var ended, inBlock bool
	for _, t := range tokens {
		line := t.Position.Line
		switch t.Type {
		case token.CommentType:
			continue
		case token.DocumentHeaderType, token.DocumentEndType:
			ended = len(content) > 0
			continue
		case token.DirectiveType:
			directiveLine = line
		case token.SequenceStartType, token.MappingStartType:
			depth++
		case token.SequenceEndType, token.MappingEndType:
			depth--
		default:
		}
		if dashes++; t.Type != token.SequenceEntryType || t.Prev == nil || t.Prev.Position.Line != line {
			dashes = 0
		}
		switch {
		case ended:
			r.failf(line, "", `a second YAML document starts here: remove the "---" or "..." before it`)
			return nil, false
		case depth+dashes > maxNesting:
			r.failf(line, "", "lists or mappings nest more than %d deep: flatten them", maxNesting)
			return nil, false
		case t.Type == token.StringType && strayNoBreakSpace.MatchString(t.Value):
			r.failf(line, "", "%v", errNoBreakSpace)
			return nil, false
		case !inBlock && (t.Type == token.DoubleQuoteType || t.Indicator == token.NotIndicator) && innerTab.MatchString(t.Origin):
			r.failf(line, "", "has a tab inside a value: type a space, or put the value in single quotes or a | block")
			return nil, false
		case line != directiveLine:
			content = append(content, t)
			inBlock = t.Type == token.LiteralType || t.Type == token.FoldedType
		}
	}
	return content, true
}

// quotedSource finds source text in a message of the YAML parser, so that it can be removed: it may be a password. The parser
// puts such text in double quotes, and single characters in single quotes.
var quotedSource = regexp.MustCompile(`:? ?"(\\.|[^"\\])*"`)

func (r *reader) syntaxError(err error) {
	line, cause := 0, "it cannot be parsed"
	if e, ok := errors.AsType[yaml.Error](err); ok && e.GetToken() != nil {
		line, cause = e.GetToken().Position.Line, quotedSource.ReplaceAllString(e.GetMessage(), "")
	}
	r.failf(line, "", "not valid YAML (%s): indent with spaces, and put quotes around values that hold signs such as : { } or ,", cause)
}

// builder turns the parser's tree into nodes. An alias shares its anchor's
// node, so nothing is copied before its size is known.
type builder struct {
	*reader
	anchors map[string]*node
	merged  int // the size of all that merge keys have copied
	broken  bool
}

// abandonf marks the tree as unusable. It reports only the first such problem, since later ones may follow from it.
func (b *builder) abandonf(line int, format string, args ...any) *node {
	if !b.broken {
		b.failf(line, "", format, args...)
	}
	b.broken = true
	return &node{}
}

func (b *builder) tooLarge(line int) *node {
	return b.abandonf(line, "aliases expand to more than %d MB: use fewer aliases inside anchors", maxExpandedSize>>20)
}

func (b *builder) build(from ast.Node) *node {
	n := &node{line: from.GetToken().Position.Line, size: nodeSize}
	switch from := from.(type) {
	case *ast.NullNode:
	case *ast.AnchorNode:
		n = b.build(from.Value)
		b.anchors[from.Name.GetToken().Value] = n
	case *ast.AliasNode:
		if anchored := b.anchors[from.Value.GetToken().Value]; anchored != nil {
			return anchored
		}
		return b.abandonf(n.line, "this alias has no anchor that ends above it: define the &anchor first, or quote a value that starts with *")
	case *ast.TagNode:
		if from.Start.Value != string(token.StringTag) {
			return b.abandonf(n.line, "YAML tags are not supported: remove the tag, or quote a value that starts with !")
		}
		return b.build(from.Value)
	case *ast.MappingKeyNode:
		return b.build(from.Value)
	case *ast.LiteralNode:
		n.kind, n.text = scalarNode, from.Value.Value
	case *ast.SequenceNode:
		n.kind = listNode
		for _, value := range from.Values {
			item := *b.build(value)
			item.line = value.GetToken().Position.Line
			n.items, n.size = append(n.items, &item), min(n.size+item.size, maxExpandedSize+1)
		}
	case *ast.MappingNode:
		b.mapping(n, from.Values)
	case *ast.MappingValueNode:
		b.mapping(n, []*ast.MappingValueNode{from})
	default:
		n.kind, n.text = scalarNode, from.GetToken().Value
	}
	if n.kind == scalarNode {
		n.size = nodeSize + len(n.text)
	}
	if n.size > maxExpandedSize {
		return b.tooLarge(n.line)
	}
	return n
}

// mapping fills n from pairs. A mapping's own keys override merged keys wherever they stand, and earlier merges override later
// ones.
func (b *builder) mapping(n *node, pairs []*ast.MappingValueNode) {
	n.kind = mapNode
	seen := map[string]int{}
	add := func(f field) {
		seen[f.key] = f.line
		n.fields, n.size = append(n.fields, f), min(n.size+len(f.key)+f.value.size, maxExpandedSize+1)
	}
	var bases []*node
	for _, pair := range pairs {
		key, value := b.build(pair.Key), b.build(pair.Value)
		f := field{key.text, pair.Key.GetToken().Position.Line, value}
		first, duplicate := seen[key.text]
		switch {
		case pair.Key.IsMergeKey() && value.kind == listNode:
			bases = append(bases, value.items...)
		case pair.Key.IsMergeKey():
			bases = append(bases, value)
		case duplicate && f.printable():
			b.failf(f.line, f.key, "is a duplicate of the key on line %d: keep one of the two", first)
		case duplicate:
			b.failf(f.line, "", "duplicate of the key on line %d: keep one of the two", first)
		default:
			add(f)
		}
	}
	for _, base := range bases {
		if base.kind != mapNode {
			b.abandonf(n.line, "<< merges only mappings: write <<: *name, for an anchor on a mapping")
		}
		if b.merged += base.size; b.merged > maxExpandedSize {
			b.tooLarge(n.line)
			return
		}
		for _, f := range base.fields {
			if _, overridden := seen[f.key]; !overridden {
				add(f)
			}
		}
	}
}

var plainName = regexp.MustCompile(`^[\pL\d_][\pL\d_.-]{0,63}$`)

// printable reports whether the key may appear in a message. YAML splits an
// unquoted URL inside braces at its commas, and the pieces of its password
// become keys with no value.
func (f field) printable() bool {
	return f.value.kind != nullNode && plainName.MatchString(f.key)
}
