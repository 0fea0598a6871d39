//! Writes a profile with one figure to a line, so that it is easy to read and edit.

use toml::{Table, Value};

use super::Profile;

impl Profile {
    /// The text that [`from_toml`](Self::from_toml) reads.
    pub fn to_toml(&self) -> String {
        let all = Table::try_from(self).expect("a profile is a table");
        let mut head = String::from(
            "# A Terrace hardware profile. Copy it, edit it and pass the copy to --hardware.\n\
             # `terrace calibrate` writes calibration, coverage, kernels and software.\n",
        );
        let mut sections = String::new();
        for (key, value) in &all {
            match value {
                Value::Table(table) if !table.contains_key("basis") => {
                    sections += &section(&format!("[{key}]"), table);
                }
                Value::Array(list) if list.iter().all(Value::is_table) => {
                    let tables = list.iter().filter_map(Value::as_table);
                    sections.extend(tables.map(|table| section(&format!("[[{key}]]"), table)));
                }
                _ => head += &format!("{key} = {value}\n"),
            }
        }
        head + &sections
    }
}

fn section(header: &str, table: &Table) -> String {
    let line = |(key, value): (&String, &Value)| match value {
        Value::Array(list) if list.first().is_some_and(Value::is_table) => {
            let items: String = list.iter().map(|item| format!("  {item},\n")).collect();
            format!("{key} = [\n{items}]\n")
        }
        _ => format!("{key} = {value}\n"),
    };
    let lines: String = table.iter().map(line).collect();
    format!("\n{header}\n{lines}")
}
