package policy

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"io"
	"reflect"
)

// RulesHash is the same for two configurations whose rules have the same settings in the same order, however their files are
// laid out. No secret goes into it: it covers only the name of a source, and a query with its variables unexpanded.
func (c *Config) RulesHash() string {
	hash := sha256.New()
	c.describe(hash, reflect.ValueOf(c.Rules))
	return fmt.Sprintf("%.6x", hash.Sum(nil))
}

// describe writes v's settings to out. It uses reflection, so that no setting can be forgotten. It leaves out zero values, so
// that a version with a new setting gives the same hash for rules that do not use it.
func (c *Config) describe(out io.Writer, v reflect.Value) {
	switch value := v.Interface().(type) {
	case Source:
		fmt.Fprintf(out, "%q", value.Name)
		return
	case Query:
		fmt.Fprintf(out, "%q", cmp.Or(c.unexpanded[value.SQL], value.SQL))
		return
	case Params, KeyTemplate:
		fmt.Fprintf(out, "%q", value)
		return
	}
	switch v.Kind() {
	case reflect.Pointer:
		c.describe(out, v.Elem())
	case reflect.Slice:
		for i := range v.Len() {
			c.describe(out, v.Index(i))
		}
	case reflect.Struct:
		for field, value := range v.Fields() {
			if field.IsExported() && field.Name != "Line" && field.Name != "Index" && !value.IsZero() {
				fmt.Fprint(out, field.Name, ":")
				c.describe(out, value)
			}
		}
	default:
		fmt.Fprintf(out, "%q", fmt.Sprint(v))
	}
	fmt.Fprint(out, ";")
}
