//! A table as the script has made it so far.

#[derive(Clone, Default)]
pub struct Shape {
    pub columns: Vec<(String, String)>,
    pub key: Vec<String>,
    pub key_name: String,
    pub renames: Vec<(String, String)>,
}

impl Shape {
    pub fn at(&self, column: &str) -> Result<usize, String> {
        self.columns.iter().position(|(name, _)| name == column).ok_or(format!("there is no column {column}"))
    }

    pub fn set_key(&mut self, key: Vec<String>, constraint: Option<String>) -> Result<(), String> {
        if !self.key.is_empty() && self.key != key {
            return Err("it has two primary keys".into());
        }
        self.key = key;
        self.key_name = constraint.unwrap_or(std::mem::take(&mut self.key_name));
        Ok(())
    }

    pub fn check_key(&self) -> Result<(), String> {
        self.key
            .iter()
            .try_for_each(|column| self.at(column).map(drop).map_err(|e| format!("{e} for the primary key")))
    }
}
