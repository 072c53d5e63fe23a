package group

import (
	"strings"
	"testing"
	"unicode"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestSpellingsFoldAlikeAndOtherTextsDoNot(t *testing.T) {
	seen := map[string]string{}
	for _, spellings := range []string{
		"mug|MUG|múg|mu\u0301g|mug  |ｍｕｇ|m\u00adug", "mud", "mug-", "mug2|mug²|mug٢", "strase|Straße|STRASSE", "lodz|Łódź", "oresund|Øresund", "aeon|Æon",
		"istanbul|İstanbul|ıstanbul", "ёж|ЕЖ", "уж", "οδός|ΟΔΟΣ", "かな|カナ", "東京", "京都", "x😀|x😺",
	} {
		all := strings.Split(spellings, "|")
		want := fold(all[0])
		if other, taken := seen[want]; taken {
			t.Errorf("%s folds like %s", all[0], other)
		}
		if seen[want] = all[0]; !strings.ContainsFunc(all[0], func(r rune) bool { return r > unicode.MaxASCII }) && want != all[0] {
			t.Errorf("%s, a plain spelling, folds to %q", all[0], want)
		}
		for _, spelling := range all {
			if got := fold(spelling); got != want {
				t.Errorf("%q folds to %q, and %q to %q", spelling, got, all[0], want)
			}
		}
	}
}

func TestCharactersThatTheDatabaseTakesToBeEqualFoldAlike_sqlVersions(t *testing.T) {
	db := testenv.NewMariaDB(t)
	var characters []string
	// From Latin to Arabic; Latin and Greek with more accents, and symbols; kana; and ligatures and other widths.
	blocks := &unicode.RangeTable{R16: []unicode.Range16{
		{Lo: 0, Hi: 0x6ff, Stride: 1}, {Lo: 0x1e00, Hi: 0x2bff, Stride: 1}, {Lo: 0x3000, Hi: 0x30ff, Stride: 1}, {Lo: 0xfb00, Hi: 0xffef, Stride: 1},
	}}
	for r := range rune(0xffff) {
		// The collations disagree about two signs: the iota subscript on its own, and the start of a part of the Quran.
		if unicode.IsGraphic(r) && unicode.Is(blocks, r) && !unicode.Is(unicode.Mn, r) && r != 0x37a && r != 0x6de {
			characters = append(characters, `"`+strings.NewReplacer(`"`, `\"`, `\`, `\\`).Replace(string(r))+`"`)
		}
	}
	newest := "utf8mb4_uca1400_ai_ci"
	if testenv.IsMySQL() {
		newest = "utf8mb4_0900_ai_ci"
	}
	for _, collation := range []string{"utf8mb4_general_ci", "utf8mb4_unicode_ci", newest} {
		rows, err := db.DB.QueryContext(t.Context(), "SELECT c, WEIGHT_STRING(c COLLATE "+collation+
			") FROM JSON_TABLE(?, '$[*]' COLUMNS (c VARCHAR(1) CHARACTER SET utf8mb4 PATH '$')) j", "["+strings.Join(characters, ",")+"]")
		if err != nil {
			t.Fatal(err)
		}
		first, n := map[string]string{}, 0
		var differing []string
		for ; rows.Next(); n++ {
			var c, weight string
			if err := rows.Scan(&c, &weight); err != nil {
				t.Fatal(err)
			}
			if other, ok := first[weight]; !ok {
				first[weight] = c
			} else if fold(c) != fold(other) {
				differing = append(differing, other+"="+c)
			}
		}
		if err := rows.Close(); err != nil || n != len(characters) {
			t.Fatalf("%d of %d rows: %v", n, len(characters), err)
		}
		if differing != nil {
			t.Errorf("under %s, %d equal pairs fold apart: %+q", collation, len(differing), differing)
		}
	}
}
