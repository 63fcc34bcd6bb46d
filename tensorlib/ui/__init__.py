"""Everything that uses Streamlit, apart from the pages."""
