use proptest::prelude::*;

use super::*;

fn read(text: &str) -> anyhow::Result<Parsed> {
    let shell = |name: &str| match name {
        "USER" => Some("shell".to_owned()),
        "EMPTY" => Some(String::new()),
        _ => None,
    };
    parse(text, &[("FLAG".into(), "flag".into())].into(), &shell)
}

/// As the replica on port 81 gets them.
fn values(text: &str) -> Vec<(String, String)> {
    read(text).unwrap().variables.into_iter().map(|(name, value)| (name, value.fill(81))).collect()
}

fn pairs<const N: usize>(pairs: [(&str, &str); N]) -> Vec<(String, String)> {
    pairs.map(|(name, value)| (name.into(), value.into())).into()
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = "# the database\nA=1\n\nexport B='two $words'\nC=\"x\ny\" # why\n";
    for text in [
        clean.into(),
        clean.trim_end().into(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace('\n', "\r"),
        clean.replace("A=1", " A = 1 "),
        clean.replace("A=1", "\u{feff}A:\u{a0}1\t# one"),
    ] {
        assert_eq!(values(&text), pairs([("A", "1"), ("B", "two $words"), ("C", "x\ny")]), "{text:?}");
    }
}

#[test]
fn each_value_is_read_as_compose_reads_it_and_the_next_line_too() {
    for (written, value) in [
        ("4  # don't raise this", "4"),
        ("4 # say \"hi", "4"),
        (" # it's", ""),
        ("#fff", "#fff"),
        ("a#b", "a#b"),
        ("My Shop", "My Shop"),
        ("it's", "it's"),
        ("*/5 * * * *", "*/5 * * * *"),
        (r#"{"a":1}"#, r#"{"a":1}"#),
        (r"C:\new\\x", r"C:\new\\x"),
        ("a=b: c", "a=b: c"),
        (r#"'{"a":1}'"#, r#"{"a":1}"#),
        (r"'it\'s \n \\' # a'b", r"it's \n \\"),
        (r#""{\"a\":'b'} # c" # JSON's"#, r#"{"a":'b'} # c"#),
        (r#""a\n\t\\n\q\\""#, "a\n\t\\n\\q\\"),
        ("\"key\nAA==\"", "key\nAA=="),
        // Dollars.
        ("pa$sword", "pa$sword"),
        ("pa$$word5$", "pa$$word5$"),
        ("\"$2b$12$abc\"", "$2b$12$abc"),
        (r"a\$b \${A} $${A}", "a$b ${A} ${A}"),
        (r#""\${A} \\${A}""#, r"${A} \one"),
        ("'${A}'", "${A}"),
        // References.
        ("${A}/x", "one/x"),
        ("${A:-b},${A-b},${A:?b},${A?b},${A:+b},${A+b}", "one,one,one,one,b,b"),
        ("${UNSET:-b c},${UNSET-b},${UNSET:+b},${UNSET+b}", "b c,b,,"),
        ("${EMPTY:-b},${EMPTY-b},${EMPTY?b},${EMPTY:+b},${EMPTY+b}", "b,,,,b"),
        ("${UNSET:-${EMPTY:-${A}}}!", "one!"),
        ("${A:-${UNSET:?never looked at}}", "one"),
        (r#"${UNSET:-{"a":{}}}"#, r#"{"a":{}}"#),
        ("127.0.0.1:${PORT},${PORT:-8080},${PORT:+:${PORT}}", "127.0.0.1:81,81,:81"),
    ] {
        let text = format!("A=one\nB={written}\nC=last\n");
        assert_eq!(values(&text), pairs([("A", "one"), ("B", value), ("C", "last")]), "{written}");
        assert_eq!(read(&text).unwrap().warnings, [""; 0], "{written}");
    }
}

#[test]
fn a_reference_has_the_value_that_the_app_gets() {
    let text = "A=${USER}\nUSER=shop\nB=${USER}\nFLAG=file\nC=${FLAG}\nPORT=3000\nD=:${PORT}\nE=http://h${D}/\nEMPTY\n";
    let expected = [("A", "shell"), ("B", "shop"), ("C", "flag"), ("D", ":81"), ("E", "http://h:81/"), ("EMPTY", "")];
    assert_eq!(values(text)[..6], pairs(expected));
}

#[test]
fn what_is_probably_not_meant_gets_a_warning() {
    let text = "A=\"x\ny\"\nB=<${UNSET}>\nC=$A:$PORT\nhunter2\n";
    assert_eq!(values(text), pairs([("A", "x\ny"), ("B", "<>"), ("C", "$A:$PORT")]));
    assert_eq!(
        read(text).unwrap().warnings,
        [
            "line 3 uses UNSET, which is not set, so it counts as empty",
            "line 4 keeps $A as text; write ${A} for its value",
            "line 4 keeps $PORT as text; write ${PORT} for its value",
            "line 5 has no =, and names no variable of the shell, so it sets nothing",
        ]
    );
}

#[test]
fn an_error_names_the_line_and_never_quotes_a_value() {
    let nested = format!("KEY={}hunter2{}", "${UNSET:-".repeat(40), "}".repeat(40));
    for (bad, words) in [
        ("hunter2 hunter2", "is not NAME=VALUE"),
        ("=hunter2", "is not NAME=VALUE"),
        ("postgres://me:hunter2@db", "is not NAME=VALUE"),
        ("KEY='hunter2", "never closed"),
        ("KEY=\"hunter2\nNEXT=\"b\"", "after its closing quote"),
        ("KEY='['hunter2']'", "after its closing quote"),
        (r#"KEY="hunter2","b""#, "after its closing quote"),
        ("KEY=${hunter2", "single quotes"),
        ("KEY=${hunter2!}", "single quotes"),
        ("KEY=hunter2${}", "single quotes"),
        ("KEY=hunter2${SECRET:?set it}", "needs a value for SECRET: set it"),
        ("KEY=hunter2${EMPTY:?}", "needs a value for EMPTY"),
        (&nested, "nested"),
    ] {
        let error = read(&format!("A=1\n{bad}\n")).err().unwrap().to_string();
        assert!(error.starts_with("line 2 ") && error.contains(words) && !error.contains("hunter2"), "{bad}: {error}");
    }
    let doubling = format!("A=${{PORT}}\n{}", "A=${A}${A}\n".repeat(64));
    assert!(read(&doubling).err().unwrap().to_string().contains("larger than 1 MiB"));
}

/// A value, and one of the ways in which it can be written.
fn written_value() -> impl Strategy<Value = (String, String)> {
    let any_text = r#"[a-c é\n\t'"\\$#{}=:]{0,12}"#;
    let double_quoted = any_text.prop_map(|text| {
        let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('$', r"\$");
        (format!("\"{escaped}\""), text)
    });
    let single_quoted = r#"[a-c é\n'"$#{}=]{0,12}"#.prop_map(|text| (format!("'{}'", text.replace('\'', r"\'")), text));
    let unquoted = r#"([a-c*{]([a-c 'é"\\=}]{0,10}[a-c'"])?)?"#.prop_map(|text| (text.clone(), text));
    prop_oneof![double_quoted, single_quoted, unquoted]
}

proptest! {
    #![proptest_config(crate::properties::seeded())]

    #[test]
    fn no_line_changes_how_another_is_read(
        lines in prop::collection::vec(("( |export )?", "[ \t]?=[ \t]?", written_value(), r#"( +#[a 'é"\\${]{0,8})?\n(\n|#['"a]\n)?"#), 0..8),
    ) {
        let (mut text, mut expected) = (String::new(), Vec::new());
        for (number, (start, separator, (written, value), end)) in lines.into_iter().enumerate() {
            text += &format!("{start}V{number}{separator}{written}{end}");
            expected.push((format!("V{number}"), value));
        }
        prop_assert_eq!(values(&text), expected);
    }
}
